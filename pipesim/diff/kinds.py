"""Causes that no factor shows, told by which kinds of parameter differ and which agree."""

from __future__ import annotations

from collections.abc import Collection

from pipesim.diff.findings import Finding, Kind
from pipesim.diff.names import depth_of, is_expert, is_replicated, is_router
from pipesim.diff.setting import Setting


def explain_kinds(
    wrong: Collection[str], right: Collection[str], setting: Setting | None
) -> Finding | None:
    causes: list[tuple[Kind, str]] = []
    has_norms = any(not is_router(name) and not name.endswith("bias") for name in wrong)
    if _follows_routers(wrong, right):
        cause = (
            "the routers' balancing loss is not linear in the batch, so micro-batches give another "
            "gradient than the full batch; compare again with its weight at 0"
        )
        causes.append(("balancing_loss", cause))
    if right and all(map(is_replicated, wrong)) and (setting.tp > 1 if setting else has_norms):
        devices = f"{setting.tp} " if setting else ""
        cause = (
            "the gradients of norms and other weights that are not split were not summed over "
            f"the {devices}tensor-parallel devices"
        )
        causes.insert(0 if has_norms else len(causes), ("partial_sum", cause))
    if not causes:
        return None
    return Finding(tuple(wrong), None, causes[0][0], "; or ".join(text for _, text in causes))


def _follows_routers(wrong: Collection[str], right: Collection[str]) -> bool:
    """That loss reaches the routers and all before them, but not the experts of the last."""
    depths = [depth_of(name) or 0 for name in (*wrong, *right) if is_router(name)]
    if not any(is_router(name) and (depth_of(name) or 0) == max(depths) for name in wrong):
        return False

    def is_later(name: str) -> bool:
        return is_expert(name) and (depth_of(name) or 0) == max(depths)

    return any(map(is_later, right)) and not any(map(is_later, wrong))
