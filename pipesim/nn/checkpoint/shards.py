"""One rank's safetensors file. Its header says whose it is, and each tensor's block and sum."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes  # noqa: F401  # teaches numpy, and so safetensors, the name bfloat16
import numpy as np
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from pipesim.errors import InputError
from pipesim.nn.parallel.strategy import VERSION, Strategy, refuse_newer
from pipesim.runtime.precision import Array

SUFFIX = ".safetensors"
RESTORE = "restore it, or use an earlier checkpoint"


class Stamp(BaseModel):
    version: int
    checkpoint: str = ""
    rank: int = 0
    crc32: dict[str, int] = {}
    cuts: dict[str, str] = {}


@dataclass(frozen=True)
class Shard:
    """`stamp` is None for a file that another program wrote."""

    file: Path
    shapes: dict[str, tuple[int, ...]]
    stamp: Stamp | None

    def read(self, name: str) -> Array:
        try:
            with safe_open(self.file, "np") as opened:
                array: Array = opened.get_tensor(name)
        except (SafetensorError, OSError, TypeError, AttributeError) as error:
            raise InputError(f"cannot be read ({error})", key=name, file=self.file) from None
        if self.stamp and self.stamp.crc32.get(name) != checksum(array):
            raise InputError(f"fails its checksum; {RESTORE}", key=name, file=self.file)
        return array


def open_shard(file: Path) -> Shard:
    """Reads the header alone, which is enough to notice a truncated file."""
    if not file.is_file():
        raise InputError(f"this shard is missing; {RESTORE}", file=file)
    try:
        with safe_open(file, "np") as opened:
            names = opened.keys()
            shapes = {name: tuple(opened.get_slice(name).get_shape()) for name in names}
            text = (opened.metadata() or {}).get("pipesim")
        stamp = Stamp.model_validate_json(text) if text else None
    except (SafetensorError, ValidationError):
        raise InputError(f"is truncated or no safetensors file; {RESTORE}", file=file) from None
    except OSError as error:
        raise InputError(f"cannot be read ({error})", file=file) from None
    refuse_newer(stamp and stamp.version, file)
    return Shard(file, shapes, stamp)


def shard_bytes(tensors: Mapping[str, Array], strategy: Strategy, rank: int) -> bytes:
    dense = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    sums = {name: checksum(array) for name, array in sorted(dense.items())}
    cuts = {name: cut for name in sums if (cut := strategy.cut_on(rank, name))}
    assert strategy.checkpoint
    stamp = Stamp(version=VERSION, checkpoint=strategy.checkpoint, rank=rank, crc32=sums, cuts=cuts)
    return save(dense, {"pipesim": json.dumps(stamp.model_dump())})


def checksum(array: Array) -> int:
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
