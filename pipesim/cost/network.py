"""Seconds of collectives and transfers, by message size and by the nodes that a group spans.

Devices are numbered as in Megatron: tensor parallelism fastest, then context, data and pipeline.
"""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

from pipesim.cost.table import Port, Send
from pipesim.spec.job import Workload
from pipesim.spec.profiles import Framework
from pipesim.units import BYTES_PER_GBIT

Collective = Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send"]
SWITCH_REDUCES_FROM = 4  # devices; with fewer, a ring moves no more bytes than the switch
MOST_DISPATCH_GAIN = 1.4  # over NCCL: a network that is unusually slow is so for DeepEP too


class Group(NamedTuple):
    size: int
    per_node: int  # members that share a node, where they are fewest

    @property
    def port(self) -> Port:
        return "node" if self.per_node == self.size else "network"


class Network:
    def __init__(self, work: Workload, framework: Framework, ranks: int) -> None:
        device = work.accelerator
        self._rank_devices = work.rank_devices
        self._node = _devices_used_per_node(work.devices_per_node, ranks * self._rank_devices)
        link_share = min(1, device.link_efficiency * framework.collective_speed)
        self._link_rate = device.link_gb_per_s * 1e9 * link_share
        self._peer_rate = (device.peer_gb_per_s or device.link_gb_per_s) * 1e9 * link_share
        self._network_rate = work.network_gbit * BYTES_PER_GBIT * device.network_efficiency
        self._link_latency_s = device.link_latency_us * 1e-6
        self._network_latency_s = device.network_latency_us * 1e-6
        self._host_rate = device.host_gb_per_s * 1e9 * device.link_efficiency
        self._message_s = framework.message_us * 1e-6
        self._switch_reduction = device.switch_reduction
        self._all_to_all_speed = framework.all_to_all_speed
        self._dispatch_speed = framework.dispatch_speed
        most = MOST_DISPATCH_GAIN * device.network_efficiency
        dispatch_share = min(framework.dispatch_network_efficiency, most)
        self._dispatch_network_rate = work.network_gbit * BYTES_PER_GBIT * dispatch_share

    def group(self, size: int, stride: int) -> Group:
        """`size` devices whose numbers are `stride` apart."""
        return Group(size, min(size, max(1, math.gcd(self._node, size * stride) // stride)))

    def seconds(self, collective: Collective, payload_bytes: float, group: Group) -> float:
        """The payload is the whole tensor: a gather's result, or the input of the others."""
        size, per_node = group
        if size == 1 or not payload_bytes:
            return 0.0
        if collective == "send":
            return self._send_s(payload_bytes, group.port)
        link_rate, hops = self._rate_among(per_node), size / per_node - 1
        latency_s = self._link_latency_s * max(1, math.log2(per_node))
        if collective == "all_to_all":
            inside_s = payload_bytes * (per_node - 1) / size / link_rate
            outside_s = payload_bytes * (size - per_node) / size / self._network_rate
            moving_s = max(inside_s, outside_s) / self._all_to_all_speed
            return latency_s + self._network_latency_s * hops + moving_s
        # Rings enter a node through the adapters of all its members.
        rate = per_node * self._network_rate if hops else math.inf
        rate = min(rate, link_rate) if per_node > 1 else rate
        moving_s = payload_bytes * (size - 1) / size / rate
        if collective != "all_reduce":
            return latency_s + self._network_latency_s * hops + moving_s
        if not hops and size >= SWITCH_REDUCES_FROM:
            moving_s /= self._switch_reduction
        tree_hops = min(hops, 2 * math.log2(hops + 1))
        return 2 * (latency_s + self._network_latency_s * tree_hops + moving_s)

    def two_hops_s(self, to_nodes_bytes: float, to_devices_bytes: float, group: Group) -> float:
        """Copies go to nodes, and on from there to devices; the sizes count the local ones too."""
        size, per_node = group
        inside_s = to_devices_bytes * (1 - 1 / per_node) / self._rate_among(per_node)
        outside_s = to_nodes_bytes * (1 - per_node / size) / self._dispatch_network_rate
        latency_s = self._link_latency_s * max(1, math.log2(per_node))
        latency_s += self._network_latency_s * math.log2(size / per_node)
        return latency_s + max(inside_s / self._dispatch_speed, outside_s)

    def send(self, message_bytes: float, sender: int, receiver: int) -> Send:
        """Between two pipeline ranks, at the pace of their slowest pair of devices."""
        first = min(sender, receiver) * self._rank_devices
        last = (max(sender, receiver) + 1) * self._rank_devices - 1
        port: Port = "node" if first // self._node == last // self._node else "network"
        return Send(self._message_s + self._send_s(message_bytes, port), port, message_bytes)

    def host_copy_s(self, size_bytes: float) -> float:
        return size_bytes / self._host_rate

    def _rate_among(self, devices: int) -> float:
        return min(self._link_rate, max(1, devices - 1) * self._peer_rate)

    def _send_s(self, message_bytes: float, port: Port) -> float:
        if port == "node":
            return self._link_latency_s + message_bytes / self._peer_rate
        return self._link_latency_s + self._network_latency_s + message_bytes / self._network_rate


def _devices_used_per_node(devices_per_node: int, devices: int) -> int:
    """A job takes the same number from every node where it can, such as 64 of a rack of 72."""
    if devices <= devices_per_node:
        return devices
    nodes = math.ceil(devices / devices_per_node)
    counts = range(nodes, min(2 * nodes, nodes + 1024))
    return next((devices // count for count in counts if devices % count == 0), devices_per_node)
