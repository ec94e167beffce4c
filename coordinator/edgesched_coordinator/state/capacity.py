"""One node's account of capacity. The coordinator plans with it, and the agent admits with it.

An attempt reserves a `Demand` until it ends. A long-lived process, such as a replica, reserves a `Hold`.
Holds share a device with each other, and with tasks, within its memory; but never with an exclusive demand.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from edgesched._protocol.advert import Device, Profile
from edgesched._protocol.wire import Demand, Hold
from edgesched._text import size_text

_SLACK = 1e-9  # ten tenths must fit in one
MODEL_PLACES = 64  # on each node
_NAMED = 3


class Reservations:
    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self.count: dict[str, float] = {}
        self.cpus = 0.0
        self.places = 0
        self.holds: Mapping[str, Hold] = {}  # by their holder's id
        self.held_bytes: dict[str, int] = {}  # by holds, of each device that has any
        self.held_host_bytes = 0
        self.exclusive: Counter[str] = Counter()  # the attempts with such a demand, by device
        self._device_bytes: dict[str, int] = {}  # this and the next are the attempts' alone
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
        if (device := self._devices.get(device_id)) is None:
            return False
        if demand.places:  # inference goes ahead of whatever else holds the node
            return self.places + demand.places <= MODEL_PLACES
        share = self.share(device_id, demand) if self._boards else demand.count
        if (
            self.count[device_id] + share > 1 + _SLACK
            or self.cpus + demand.cpus > self._profile.cpus + _SLACK
            or (demand.exclusive and self.held_bytes.keys() & {device_id, *demand.others})
        ):
            return False
        for other in demand.others:
            if self.count.get(other, 1):
                return False
        # Holds may outgrow the memory, and a task that needs none still fits then.
        on_device = demand.device_memory_bytes
        if on_device and on_device > device.memory_bytes - self.device_bytes(device_id):
            return False
        on_host = demand.memory_bytes + on_device * device.shares_host_memory
        return not on_host or on_host + self._host_bytes + self.held_host_bytes <= self._profile.memory_bytes

    @property
    def free_cpus(self) -> float:
        return self._profile.cpus - self.cpus

    @property
    def task_memory_bytes(self) -> int:
        """The node's memory that holds leave to tasks."""
        return max(0, self._profile.memory_bytes - self.held_host_bytes)

    def device_bytes(self, device_id: str) -> int:
        """All that is reserved of a device's memory."""
        return self._device_bytes[device_id] + self.held_bytes.get(device_id, 0)

    def blocked_by(self, device_id: str, demand: Demand) -> str | None:
        """Names the holds that would keep a demand off a device even if no task ran."""
        if device_id in self.held_bytes:
            here = [hold for hold in self.holds.values() if hold.device == device_id]
            size_bytes = self._devices[device_id].memory_bytes
            if demand.exclusive:
                return f"{_owners(here)} {device_id}"
            if size_bytes and demand.device_memory_bytes > max(0, size_bytes - self.held_bytes[device_id]):
                held, size = size_text(self.held_bytes[device_id]), size_text(size_bytes)
                return f"{_owners(here)} {held} of the {size} of {device_id}"
        if self.holds and self.on_host(device_id, demand) > self.task_memory_bytes:
            held, size = size_text(self.held_host_bytes), size_text(self._profile.memory_bytes)
            return f"{_owners(self.holds.values())} {held} of the {size} of {self._profile.name}"
        return None

    def can_hold(self, hold: Hold) -> bool:
        return not self.exclusive[hold.device] and self._has_memory(
            hold, self.holds.values(), self._device_bytes[hold.device], self._host_bytes
        )

    def could_hold(self, hold: Hold) -> bool:
        """Whether it will fit once the running tasks, and the holders that are stopping, have ended."""
        return self._has_memory(hold, [one for one in self.holds.values() if not one.stopping], 0, 0)

    def set_holds(self, holds: Mapping[str, Hold]) -> None:
        """Replaces them all. They need not fit: a process may turn out larger than its estimate."""
        self.holds, self.held_bytes = holds, {}
        self.held_host_bytes = sum(self.on_host(hold.device, hold) for hold in holds.values())
        for hold in holds.values():
            self.held_bytes[hold.device] = self.held_bytes.get(hold.device, 0) + hold.device_memory_bytes

    def _has_memory(self, hold: Hold, others: Collection[Hold], device_bytes: int, host_bytes: int) -> bool:
        """A device of unknown size is taken to have room."""
        every, size_bytes = [hold, *others], self._devices[hold.device].memory_bytes
        device_bytes += sum(one.device_memory_bytes for one in every if one.device == hold.device)
        host_bytes += sum(self.on_host(one.device, one) for one in every)
        return host_bytes <= self._profile.memory_bytes and (device_bytes <= size_bytes or not size_bytes)

    def would_delay(self, device_id: str, demand: Demand, their_device_id: str, theirs: Demand) -> bool:
        """Whether this takes cpus or memory of the node that a task on another slot is short of."""
        memory_left = self.task_memory_bytes - self._host_bytes
        return (demand.cpus > 0 and self.cpus + theirs.cpus > self._profile.cpus + _SLACK) or (
            self.on_host(device_id, demand) > 0 and self.on_host(their_device_id, theirs) > memory_left
        )

    def take(self, device_id: str, demand: Demand, sign: int = 1) -> None:
        self.count[device_id] += sign * self.share(device_id, demand)
        for other in demand.others:
            self.count[other] = float(sign > 0)
        if demand.exclusive:
            for held in (device_id, *demand.others):
                self.exclusive[held] += sign
        self.cpus += sign * demand.cpus
        self.places += sign * demand.places
        if demand.device_memory_bytes or demand.memory_bytes:
            self._device_bytes[device_id] += sign * demand.device_memory_bytes
            self._host_bytes += sign * self.on_host(device_id, demand)
        # Rounding errors must not add up over millions of tasks.
        if self.count[device_id] < _SLACK:
            self.count[device_id] = 0.0
        if self.cpus < _SLACK:
            self.cpus = 0.0

    def release(self, device_id: str, demand: Demand) -> None:
        self.take(device_id, demand, sign=-1)

    def on_host(self, device_id: str, demand: Demand | Hold) -> int:
        shared = self._devices[device_id].shares_host_memory
        return demand.memory_bytes + (demand.device_memory_bytes if shared else 0)


def _owners(holds: Collection[Hold]) -> str:
    """With their verb: "the model a and the model b hold"."""
    names = sorted({hold.owner for hold in holds})
    more = [f"{len(names) - _NAMED} more"] if len(names) > _NAMED else []
    return " and ".join(names[:_NAMED] + more) + (" holds" if len(names) == 1 else " hold")
