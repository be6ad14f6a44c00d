"""What each framework refuses to launch. pipesim simulates it all the same, with a warning."""

from __future__ import annotations

from pipesim.schedule.shape import Shape


def refusal(name: str, shape: Shape) -> str | None:
    """Why `shape.framework` would not run the named schedule, or None if it would."""
    ranks, microbatches = shape.ranks, shape.microbatches
    if shape.framework == "mindspore" and microbatches < ranks:
        return f"MindSpore needs at least {ranks} micro-batches for {ranks} ranks"
    if shape.framework == "torch" and name == "1f1b" and microbatches < ranks:
        return f"torch's 1F1B needs at least {ranks} micro-batches for {ranks} ranks"
    if shape.framework == "torch" and name == "interleaved" and shape.torch_group is None:
        return f"torch cannot share {microbatches} micro-batches among equal rounds"
    if shape.framework == "megatron" and name == "interleaved" and shape.chunks > 1:
        return megatron_grouping(shape)
    return None


def megatron_grouping(shape: Shape) -> str | None:
    """Why Megatron would refuse these interleaving groups, or None if it takes them."""
    ranks, microbatches = shape.ranks, shape.microbatches
    group = shape.group or (shape.framework == "torch" and shape.torch_group) or ranks
    if not ranks <= group <= microbatches:
        return f"Megatron needs pp <= group <= micro-batches, here {ranks}, {group}, {microbatches}"
    if 0 < microbatches % group < ranks:
        return (
            f"Megatron needs a last group of at least pp = {ranks} micro-batches, "
            f"but groups of {group} leave {microbatches % group} of {microbatches}"
        )
    return None
