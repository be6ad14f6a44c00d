"""What each framework offers, and at which sizes. pipesim simulates the rest all the same."""

from __future__ import annotations

from dataclasses import replace

from pipesim.schedule.shape import FrameworkFamily, Shape

TITLES: dict[FrameworkFamily, str] = {
    "megatron": "Megatron",
    "torch": "torch",
    "mindspore": "MindSpore",
}
_CLASSIC = ("gpipe", "1f1b", "interleaved")
BUILT_IN: dict[FrameworkFamily, tuple[str, ...]] = {
    "megatron": ("1f1b", "interleaved"),
    "torch": (*_CLASSIC, "looped-bfs", "interleaved-zb", "zb-v", "dualpipe-v"),
    "mindspore": (*_CLASSIC, "interleaved-low-memory", "looped-bfs", "dualpipe-v"),
}


def unavailable(name: str, framework: FrameworkFamily) -> str | None:
    """Why the framework cannot run the schedule at any size, or None if it can.

    torch runs any order from a CSV, that of `auto` included.
    """
    if framework == "torch" or name in BUILT_IN[framework]:
        return None
    return f"{TITLES[framework]} does not offer {name}, only {', '.join(BUILT_IN[framework])}"


def refusal(name: str, shape: Shape) -> str | None:
    """Why `shape.framework` would refuse the named schedule at these sizes, or None."""
    ranks, microbatches = shape.ranks, shape.microbatches
    if name == "dualpipe-v" and microbatches < 2 * ranks:
        runner = "MindSpore" if shape.framework == "mindspore" else "torch"
        return f"{runner}'s DualPipeV needs at least {2 * ranks} micro-batches for {ranks} ranks"
    if shape.framework == "torch":
        return _torch_refusal(name, shape)
    if shape.framework == "mindspore":
        return _mindspore_refusal(shape)
    return megatron_grouping(shape) if name == "interleaved" and shape.chunks > 1 else None


def _torch_refusal(name: str, shape: Shape) -> str | None:
    ranks, microbatches = shape.ranks, shape.microbatches
    if name == "1f1b" and microbatches < ranks:
        return f"torch's 1F1B needs at least {ranks} micro-batches for {ranks} ranks"
    if name not in ("interleaved", "interleaved-zb"):
        return None
    if shape.torch_group is None:
        rounds = microbatches // ranks
        return (
            f"torch cannot share {microbatches} micro-batches among {rounds} equal rounds "
            f"(micro-batches // pp); it would take {rounds * ranks} or {(rounds + 1) * ranks}"
        )
    if shape.groups != replace(shape, group=None).groups:
        return f"torch derives groups of {shape.torch_group}, and runs others only from a CSV"
    return None


def _mindspore_refusal(shape: Shape) -> str | None:
    if shape.microbatches < shape.ranks:
        return f"MindSpore needs at least {shape.ranks} micro-batches for {shape.ranks} ranks"
    if shape.groups != replace(shape, group=None).groups:
        return f"MindSpore has no setting for the group: it takes pp = {shape.ranks} at a time"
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
