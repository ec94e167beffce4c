"""What running attempts hold of one node. The coordinator plans with this, and the agent admits with it."""

from collections.abc import Sequence

from edgesched._protocol.advert import Device, Profile
from edgesched._protocol.wire import Demand

_SLACK = 1e-9  # ten tenths must fit in one
MODEL_PLACES = 64  # on each node


class Reservations:
    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self.count: dict[str, float] = {}
        self.cpus = 0.0
        self.places = 0
        self._device_bytes: dict[str, int] = {}
        self._host_bytes = 0
        self.set_devices(profile.devices)

    def set_devices(self, devices: Sequence[Device]) -> None:
        """A node's devices may be added to, or described anew. None goes."""
        self._devices = {device.id: device for device in devices}
        self._boards = {device.id for device in devices if device.is_board}
        self.count = dict.fromkeys(self._devices, 0.0) | self.count
        self._device_bytes = dict.fromkeys(self._devices, 0) | self._device_bytes

    def share(self, device_id: str, demand: Demand) -> float:
        """A board serves one task at a time."""
        return 1.0 if device_id in self._boards and demand.count else demand.count

    def fits(self, device_id: str, demand: Demand) -> bool:
        device = self._devices.get(device_id)
        if demand.places:  # inference goes ahead of whatever else holds the node
            return device is not None and self.places + demand.places <= MODEL_PLACES
        return (
            device is not None
            and self.count[device_id] + self.share(device_id, demand) <= 1 + _SLACK
            and not (demand.others and any(self.count.get(other, 1) for other in demand.others))
            and self.cpus + demand.cpus <= self._profile.cpus + _SLACK
            and self._host_bytes + self.on_host(device_id, demand) <= self._profile.memory_bytes
            and self._device_bytes[device_id] + demand.device_memory_bytes <= device.memory_bytes
        )

    def would_delay(self, device_id: str, demand: Demand, their_device_id: str, theirs: Demand) -> bool:
        """Whether this takes cpus or memory of the node that a task on another slot is short of."""
        memory_left = self._profile.memory_bytes - self._host_bytes
        return (demand.cpus > 0 and self.cpus + theirs.cpus > self._profile.cpus + _SLACK) or (
            self.on_host(device_id, demand) > 0 and self.on_host(their_device_id, theirs) > memory_left
        )

    def take(self, device_id: str, demand: Demand) -> None:
        self._add(device_id, demand, 1)

    def release(self, device_id: str, demand: Demand) -> None:
        self._add(device_id, demand, -1)

    def _add(self, device_id: str, demand: Demand, sign: int) -> None:
        self.count[device_id] += sign * self.share(device_id, demand)
        for other in demand.others:
            self.count[other] = float(sign > 0)
        self.cpus += sign * demand.cpus
        self.places += sign * demand.places
        self._device_bytes[device_id] += sign * demand.device_memory_bytes
        self._host_bytes += sign * self.on_host(device_id, demand)
        # Rounding errors must not add up over millions of tasks.
        if self.count[device_id] < _SLACK:
            self.count[device_id] = 0.0
        if self.cpus < _SLACK:
            self.cpus = 0.0

    def on_host(self, device_id: str, demand: Demand) -> int:
        shared = self._devices[device_id].shares_host_memory
        return demand.memory_bytes + (demand.device_memory_bytes if shared else 0)
