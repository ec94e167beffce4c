"""What a task runs on a given device: its own program, or a variant of a kernel that an operator added."""

from typing import NamedTuple

from edgesched._protocol.advert import Device
from edgesched._protocol.kernels import Choice, Kernel, Variant
from edgesched._spec.task import Task
from edgesched_coordinator.tasks.state import TaskState

_MOST_CHOICES = 8192


class Pick(NamedTuple):
    """The variant that suits one device."""

    variant: Variant
    choice: Choice


class Programs:
    def __init__(self, kernels: dict[str, Kernel]) -> None:
        self.kernels = kernels
        self._picks: dict[tuple[str, Device, tuple[int, ...]], tuple[Kernel, Pick | None]] = {}

    def added(self, spec: Task) -> Kernel | None:
        """The added kernel that the task names. One that was removed leaves its name to the shipped one."""
        if spec.source is not None or (kernel := self.kernels.get(spec.entry)) is None:
            return None
        return kernel if kernel.variants and spec.traits.requires == "kernel" else None

    def exceeded(self, spec: Task) -> dict[int, str]:
        """The variants that a task is beyond, and why. None if that is all of them: its worker says so."""
        kernel = self.added(spec)
        exceeded = kernel.exceeded(spec.args) if kernel and kernel.sizes else {}
        return {} if kernel and len(exceeded) == len(kernel.variants) else exceeded

    def pick(self, task: TaskState, device: Device) -> Pick | None:
        if not self.kernels or (kernel := self.added(task.spec)) is None:
            return None
        key = (kernel.name, device, tuple(task.bound.exceeded))
        known = self._picks.get(key)
        if known is None or known[0] is not kernel:
            if len(self._picks) >= _MOST_CHOICES:
                self._picks.clear()
            known = self._picks[key] = (kernel, _pick(kernel, device, key[2]))
        return known[1]

    def program(self, task: TaskState, device: Device) -> str:
        """What a worker of the device must hold."""
        if not self.kernels or (pick := self.pick(task, device)) is None:
            return task.program
        if task.spec.options and not pick.variant.binary:  # other options make another build of the file
            return f"{pick.variant.program}:{task.program}"
        return pick.variant.program


def _pick(kernel: Kernel, device: Device, exceeded: tuple[int, ...]) -> Pick | None:
    if (index := kernel.variant_for(device, exceeded)) is None:
        return None
    variant = kernel.variants[index]
    return Pick(variant, Choice(kernel.manifest, index, variant.digest))
