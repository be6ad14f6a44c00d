"""The clusters that a scenario offers to `plan`, and what running on each costs."""

from __future__ import annotations

from itertools import product
from typing import NamedTuple

from pipesim.errors import ScenarioError
from pipesim.search.axes import Axis, listed
from pipesim.search.goodput import Failures
from pipesim.spec.document import Document
from pipesim.spec.settings import Settings, value_at, with_changes

ACCELERATOR, DEVICES, PRICE = "cluster.accelerator", "cluster.devices", "cluster.price_per_hour"
MAX_CLUSTERS = 128
SECONDS_PER_HOUR = 3600
USUAL_CHECKPOINT_S, USUAL_RESTART_S = 60, 600  # Meta's restarts take 5 to 20 min, arXiv:2410.21680


class Terms(NamedTuple):
    price_per_hour: float | None = None  # of one device
    failures: Failures | None = None


def cluster_settings(settings: Settings) -> list[Settings]:
    """The scenario on each of its clusters. A bound on the devices stands for doublings."""
    accelerators, devices = (value_at(settings, key) for key in (ACCELERATOR, DEVICES))
    if not isinstance(accelerators, list) and not isinstance(devices, list | dict):
        return [settings]
    if isinstance(devices, dict) and devices.keys() < {"min", "max"}:
        raise ScenarioError("needs both ends, as in {min: 256, max: 4096}", key=DEVICES)
    axis = Axis.read(devices, DEVICES)
    doublings = {axis.high, *(axis.low << n for n in range(axis.high.bit_length()))}
    counts = [None] if devices is None else axis.among(sorted(doublings))
    pairs = list(product(listed(accelerators, ACCELERATOR), counts))
    if len(pairs) > MAX_CLUSTERS:
        problem = f"{len(pairs)} clusters are past the limit of {MAX_CLUSTERS}; list fewer"
        raise ScenarioError(problem, key=DEVICES)
    return [with_changes(settings, {ACCELERATOR: name, DEVICES: n}) for name, n in pairs]


def terms_of(document: Document) -> Terms:
    cluster, training = document.cluster, document.training
    assert cluster
    price = cluster.price_per_hour
    if isinstance(price, dict):
        name, by_name = cluster.accelerator.name, {k.lower(): v for k, v in price.items()}
        if (price := by_name.get(name.lower())) is None:
            raise ScenarioError(f"has no price for {name}; add one, as {name}: 2.5", key=PRICE)
    if cluster.mtbf_hours is None:
        return Terms(price)
    checkpoint_s = USUAL_CHECKPOINT_S if training.checkpoint_s is None else training.checkpoint_s
    restart_s = USUAL_RESTART_S if training.restart_s is None else training.restart_s
    between_s = cluster.mtbf_hours * SECONDS_PER_HOUR / cluster.devices
    return Terms(price, Failures(between_s, checkpoint_s, restart_s))
