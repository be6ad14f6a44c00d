"""Finds, for each gradient of the candidate, the one of the reference that it should equal."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from pipesim.diff.names import in_model_order, is_embedding, is_head, unwrapped
from pipesim.errors import InputError
from pipesim.tensor_files import StoredTensor

Tensors = Mapping[str, StoredTensor]


@dataclass(frozen=True)
class Pairing:
    pairs: dict[str, tuple[StoredTensor, StoredTensor]]  # reference and candidate, in model order
    missing: tuple[str, ...]  # in the reference only
    extra: tuple[str, ...]  # in the candidate only
    copies: tuple[str, ...]  # the candidate's embedding and head, if one reference stands for both


def pair_up(reference: Tensors, candidate: Tensors, candidate_path: Path) -> Pairing:
    """Raises InputError if the two cannot be dumps of one model."""
    for tensor in (*reference.values(), *candidate.values()):
        _refuse_raw_bits(tensor)
    found = under_names_of(reference, candidate)
    pairs = {name: (reference[name], found[name]) for name in reference if name in found}
    copies = _tied_copies(reference, found)
    if copies and len(known := [name for name in copies if name in reference]) == 1:
        pairs |= {name: (reference[known[0]], found[name]) for name in copies}
    else:
        copies = ()
    missing = in_model_order(name for name in reference if name not in pairs)
    extra = in_model_order(name for name in found if name not in pairs)
    if missing and extra:
        raise InputError(
            f"the names differ: only the reference has {listed(missing)}, and only the candidate "
            f"has {listed(extra)}; write both dumps with the same names",
            file=candidate_path,
        )
    for expected, actual in pairs.values():
        require_same_shape(expected, actual)
    return Pairing({name: pairs[name] for name in in_model_order(pairs)}, missing, extra, copies)


def under_names_of(reference: Tensors, other: Tensors) -> dict[str, StoredTensor]:
    """The other's tensors, renamed where only a wrapper's prefix sets them apart."""
    unmatched = {unwrapped(name): name for name in reference if name not in other}
    return {
        name if name in reference else unmatched.pop(unwrapped(name), name): tensor
        for name, tensor in other.items()
    }


def require_same_shape(expected: StoredTensor, actual: StoredTensor) -> None:
    if actual.shape == expected.shape:
        return
    if actual.shape == expected.shape[::-1]:
        fix = "transpose it"
    elif actual.size and expected.size > actual.size and expected.size % actual.size == 0:
        fix = f"if it is one of {expected.size // actual.size} shards, gather them before dumping"
    else:
        fix = "dump the same model on both sides, without padding"
    problem = f"has the shape {list(actual.shape)}, but {list(expected.shape)} in the reference"
    raise InputError(f"{problem}; {fix}", key=actual.name, file=actual.file)


def listed(names: Iterable[str], most: int = 3) -> str:
    names = list(names)
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def _tied_copies(reference: Tensors, candidate: Tensors) -> tuple[str, ...]:
    """A model in one piece lists a tied weight once, and a pipeline once for each end."""
    embeddings = [name for name in candidate if is_embedding(name)]
    heads = [name for name in candidate if is_head(name)]
    for copies in ((embedding, head) for embedding in embeddings for head in heads):
        same_shape = candidate[copies[0]].shape == candidate[copies[1]].shape
        if same_shape and not all(name in reference for name in copies):
            return copies
    return ()


def _refuse_raw_bits(tensor: StoredTensor) -> None:
    if tensor.dtype.kind in "iu" and tensor.dtype.itemsize == 2:
        problem = f"has the type {tensor.dtype}; if those are bfloat16's bits, save it as float32"
        raise InputError(f"{problem} or in a .safetensors file", key=tensor.name, file=tensor.file)
