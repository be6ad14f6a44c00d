"""Named tensors in .safetensors and .npz files, read in pieces and never unpickled.

Both libraries' own readers return whole tensors, and one embedding can be larger than the memory
that a comparison may use. So they check the headers here, and the values are read as plain bytes.
"""

from __future__ import annotations

import json
import math
import re
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import ml_dtypes
import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from pipesim.errors import InputError, shown

SUFFIXES = (".safetensors", ".npz")
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
_SAFETENSORS_DTYPES = {
    "BF16": BFLOAT16,
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    **{f"{k.upper()}{8 * size}": np.dtype(f"<{k}{size}") for k in "iu" for size in (1, 2, 4, 8)},
    "BOOL": np.dtype(bool),
}
_LENGTH_BYTES = 8  # a safetensors file starts with the length of its JSON header
_DAMAGE = (
    *(SafetensorError, zipfile.BadZipFile, zlib.error, tokenize.TokenError),
    *(EOFError, ValueError, SyntaxError, TypeError, RuntimeError),
)


@dataclass(frozen=True)
class StoredTensor:
    name: str
    file: Path
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    open_values: Callable[[], IO[bytes]]  # a stream that stands at the first value
    column_major: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def pieces(self, length: int) -> Iterator[NDArray[Any]]:
        """The values in row-major order, `length` at a time."""
        if self.column_major:
            values = self.read().flat
            yield from (values[start : start + length] for start in range(0, self.size, length))
            return
        with _reading(self.file), self.open_values() as stream:
            for start in range(0, self.size, length):
                yield self._take(stream, min(length, self.size - start))

    def read(self) -> NDArray[Any]:
        with _reading(self.file), self.open_values() as stream:
            values = self._take(stream, self.size)
        return values.reshape(self.shape, order="F" if self.column_major else "C")

    def _take(self, stream: IO[bytes], count: int) -> NDArray[Any]:
        data = stream.read(count * self.dtype.itemsize)
        if len(data) < count * self.dtype.itemsize:
            raise EOFError(f"{self.name} ends early")
        return np.frombuffer(data, self.dtype)


@contextmanager
def open_tensors(path: Path) -> Iterator[dict[str, StoredTensor]]:
    """The tensors of a file, or of all the files in a folder, by name."""
    tensors: dict[str, StoredTensor] = {}
    with ExitStack() as archives:
        for file in files_in(path) if path.is_dir() else [path]:
            with _reading(file):
                found = _list_file(file, archives)
            for tensor in found:
                if (first := tensors.setdefault(tensor.name, tensor)) is not tensor:
                    raise InputError(
                        f"is also in {first.file.name}; keep one replica's files, and number the "
                        "layers through the whole model, not from 0 on each stage",
                        key=tensor.name,
                        file=file,
                    )
        if not tensors:
            raise InputError("holds no tensors; write it again after the backward pass", file=path)
        yield tensors


def files_in(folder: Path) -> list[Path]:
    with _reading(folder):
        visible = [file for file in folder.iterdir() if not file.name.startswith(".")]
    files = [file for file in visible if file.suffix.lower() in SUFFIXES]
    if not files:
        raise InputError("holds no .safetensors or .npz file; check the path", file=folder)
    return sorted(files, key=lambda file: natural_order(file.name))


def natural_order(name: str) -> list[tuple[int, str]]:
    """A sort key under which layer 2 comes before layer 10."""
    parts = re.split(r"([0-9]+)", name)
    return [(len(part) if number % 2 else 0, part) for number, part in enumerate(parts)]


def _list_file(file: Path, archives: ExitStack) -> list[StoredTensor]:
    """Goes by the content, since files get renamed."""
    if file.exists() and not file.is_file():
        raise InputError("is not a plain file; save the tensors to one", file=file)
    with file.open("rb") as stream:
        start = stream.read(_LENGTH_BYTES + 1)
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _list_npz(file, archives.enter_context(zipfile.ZipFile(file)))
    if start[_LENGTH_BYTES - 1 :] == b"\0{":
        return _list_safetensors(file)
    if start.startswith(b"\x80") and start[1:2] in b"\x02\x03\x04\x05":
        raise _pickle_error(file)
    if len(start) <= _LENGTH_BYTES:
        raise EOFError(f"it has only {len(start)} bytes")
    raise InputError("is neither a .safetensors nor a .npz file; save it as one", file=file)


def _list_safetensors(file: Path) -> list[StoredTensor]:
    with safe_open(file, framework="numpy"):  # checks the offsets against shapes and file size
        pass
    with file.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(_LENGTH_BYTES), "little")))
        values_start = stream.tell()
    header.pop("__metadata__", None)
    tensors = []
    for name, entry in header.items():
        if entry["dtype"] not in _SAFETENSORS_DTYPES:
            raise _dtype_error(file, name, entry["dtype"])
        dtype = _SAFETENSORS_DTYPES[entry["dtype"]]
        opener = partial(_open_at, file, values_start + entry["data_offsets"][0])
        tensors.append(StoredTensor(name, file, tuple(entry["shape"]), dtype, opener))
    return tensors


def _open_at(file: Path, offset: int) -> IO[bytes]:
    stream = file.open("rb")
    stream.seek(offset)
    return stream


def _list_npz(file: Path, archive: zipfile.ZipFile) -> list[StoredTensor]:
    if any(name.endswith(".pkl") for name in archive.namelist()):
        raise _pickle_error(file)
    tensors = []
    for member in archive.infolist():
        if not member.filename.endswith(".npy"):
            problem = f"holds {shown(member.filename)}, which is no array; write it with np.savez"
            raise InputError(problem, file=file)
        name = member.filename.removesuffix(".npy")
        with archive.open(member) as stream:
            is_first_version = npy.read_magic(stream) == (1, 0)
            read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
            shape, column_major, dtype = read(stream)
            header_bytes = stream.tell()
        if dtype.hasobject:
            raise _pickle_error(file, name)
        if dtype.kind == "V" and dtype.itemsize == 2:  # how numpy stores ml_dtypes' bfloat16
            dtype = BFLOAT16
        elif dtype.kind not in "fiub" or dtype.itemsize > 8:
            raise _dtype_error(file, name, str(dtype))
        expected_bytes = header_bytes + math.prod(shape) * dtype.itemsize
        if min(shape, default=0) < 0 or member.file_size != expected_bytes:
            raise EOFError(f"{name} does not have the size of its shape")
        opener = partial(_open_member, archive, member, header_bytes)
        tensors.append(StoredTensor(name, file, shape, dtype, opener, column_major))
    return tensors


def _open_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, offset: int) -> IO[bytes]:
    stream = archive.open(member)
    stream.read(offset)  # a seek would turn off the checksum
    return stream


def _pickle_error(file: Path, name: str | None = None) -> InputError:
    return InputError(
        "is a pickle, which could run code and is never opened; save plain tensors with "
        "safetensors' save_file(tensors, path) or np.savez(path, **tensors)",
        key=name,
        file=file,
    )


def _dtype_error(file: Path, name: str, dtype: str) -> InputError:
    return InputError(f"has the type {dtype}; save it as float32", key=name, file=file)


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError("no such file; check the path", file=file) from None
    except OSError as error:
        reason = (error.strerror or str(error)).lower()
        raise InputError(f"cannot be read ({reason}); check the file", file=file) from None
    except _DAMAGE as error:
        reason = str(error).removeprefix("Error while deserializing header: ")[:100]
        reason = reason.replace("File is not a zip file", "the archive's end is missing")
        problem = f"is truncated or damaged ({reason}); write or copy it again"
        raise InputError(problem, file=file) from None
