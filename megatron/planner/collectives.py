"""The bytes that a rank sends in a collective, and how long that takes."""

import math
from typing import NamedTuple

from megatron.planner.devices import Device

# Assumed: the share of a data sheet's bandwidth that is reached, and the seconds that a hop takes.
_ACHIEVED = 0.8
_LINK_DELAY, _NETWORK_DELAY = 2e-6, 5e-6


class RankGroup(NamedTuple):
    """Ranks that take part in a collective, `stride` apart."""

    size: int
    stride: int


class Transfer(NamedTuple):
    """The bytes that a rank sends, and the time that this takes."""

    sent: float = 0
    seconds: float = 0

    def times(self, count: float) -> "Transfer":
        return Transfer(self.sent * count, self.seconds * count)

    def plus(self, other: "Transfer") -> "Transfer":
        return Transfer(self.sent + other.sent, self.seconds + other.seconds)


def achieved(bandwidth: float) -> float:
    """The bytes per second that are reached, from a data sheet's GB/s."""
    return bandwidth * 1e9 * _ACHIEVED


def message(device: Device, world_size: int, size: float) -> Transfer:
    """A send to another pipeline stage, taken to cross the network if there are several hosts."""
    is_near = world_size <= device.per_host
    bandwidth = device.link_bandwidth if is_near else device.network_bandwidth
    return Transfer(size, size / achieved(bandwidth) + _NETWORK_DELAY)


def ring(device: Device, group: RankGroup, whole: float, calls: float = 1) -> Transfer:
    """An all-gather or a reduce-scatter. The ranks on a host pool their network links."""
    local = _members_on_a_host(device, group)
    hosts, bandwidth = math.ceil(group.size / local), device.link_bandwidth
    if hosts > 1:
        bandwidth = min(bandwidth, local * device.network_bandwidth)
    sent = whole * (group.size - 1) / group.size
    delay = (group.size - hosts) * _LINK_DELAY + (hosts - 1) * _NETWORK_DELAY
    return Transfer(sent, sent / achieved(bandwidth) + calls * delay)


def tree(device: Device, group: RankGroup, whole: float, calls: float) -> Transfer:
    """An all-reduce: the bytes of a reduce-scatter and an all-gather, in few hops."""
    delay = 2 * math.log2(group.size) * _NETWORK_DELAY
    return ring(device, group, 2 * whole, calls=0).plus(Transfer(0, calls * delay))


def all_to_all(device: Device, group: RankGroup, whole: float) -> Transfer:
    if group.size == 1 or not whole:
        return Transfer()
    local = _members_on_a_host(device, group)
    inside, outside = whole * (local - 1) / group.size, whole * (1 - local / group.size)
    near, far = achieved(device.link_bandwidth), achieved(device.network_bandwidth)
    seconds = max(inside / near, outside / far)
    return Transfer(inside + outside, seconds + 4 * _NETWORK_DELAY)


def _members_on_a_host(device: Device, group: RankGroup) -> int:
    return min(max(device.per_host // group.stride, 1), group.size)
