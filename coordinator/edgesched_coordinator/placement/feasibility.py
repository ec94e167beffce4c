"""Hard limits: whether a slot could ever run a task, and if not, why."""

import math
import re
from collections.abc import Collection, Hashable, Mapping

from msgspec.structs import replace

from edgesched._errors import TaskError
from edgesched._protocol.advert import Device, Profile
from edgesched._spec.device_models import is_slice, matches_model
from edgesched._spec.models import Model
from edgesched._spec.task import Needs, Task
from edgesched._text import quoted, size_text, suggestion
from edgesched_coordinator.state.nodes import Node, Slot
from edgesched_coordinator.tasks.permissions import is_confined
from edgesched_coordinator.tasks.programs import Programs
from edgesched_coordinator.tasks.state import TaskState

_CPU_ID = re.compile(r".*/cpu\d+")
_MODELS_LISTED = 16


def queue_key(task: TaskState) -> Hashable:
    """Tasks with the same key have one service and account, and get the same answers from `mismatch`."""
    spec, needs = task.spec, task.spec.needs
    return (
        task.service.name,
        spec.kind,
        spec.entry if spec.source is None else None,
        task.account,
        spec.debug,
        bool(spec.options),
        tuple(task.bound.exceeded),
        task.bound.demand.count == 0,
        task.bound.needs_card,
        needs.device_type,
        needs.device_model,
        needs.device_id,
        needs.node,
        frozenset(needs.labels.items()) if needs.labels else None,
    )


def slots_for(task: TaskState, node: Node) -> list[Slot]:
    return [slot for slot in node.slots if slot.is_for(task.bound.demand)]


def _unwanted(task: TaskState, slot: Slot) -> str | None:
    if task.bound.needs_card and slot.device.is_integrated:
        return "is an integrated GPU, which only a task that names it gets while the mesh has a card"
    return unwanted(task.spec.needs, slot.device, slot.node.profile) or _unconfined(task, slot.node.profile)


def _unconfined(task: TaskState, profile: Profile) -> str | None:
    if profile.cannot_confine and is_confined(task.service.name, task.spec):
        return f"cannot confine a service's code: {profile.cannot_confine} (see `edgesched doctor` there)"
    return None


def needs_card(task: TaskState, nodes: Collection[Node]) -> bool:
    """A program that was written for a card, and gets an integrated GPU, falls back to the CPU in silence."""
    if task.traits.reserves != "cores" or not task.bound.demand.count:
        return False
    needs = task.spec.needs
    return needs.device_type in (None, "gpu") and any(
        device.type == "gpu" and not device.is_integrated and not unwanted(needs, device, node.profile)
        for node in nodes
        if needs.node in (None, node.name)
        and not _unconfined(task, node.profile)
        and (task.traits.requires != "function" or task.spec.entry in node.profile.functions)
        for device in node.profile.devices
    )


def unwanted(needs: Needs, device: Device, profile: Profile) -> str | None:
    if needs.node not in (None, profile.name):
        return f"is not on the node {quoted(needs.node)}"
    if needs.device_id not in (None, device.id):
        return f"is not the device {quoted(needs.device_id)}"
    if needs.device_type not in (None, device.type):
        return f"is not of type {quoted(needs.device_type)}"
    if needs.device_model is not None and not matches_model(needs.device_model, full_model(device)):
        has = f"is {quoted(device.model)}" if device.model else "names no model"
        return f"{has}, and the task needs the model {quoted(needs.device_model)}"
    for key, value in needs.labels.items():
        if profile.labels.get(key) != value:
            return f"lacks the label {quoted(f'{key}={value}')}"
    return None


def full_model(device: Device) -> str:
    """What a `device_model` is matched against."""
    return f"{device.vendor} {device.model}"


def unknown_model(needs: Needs, nodes: Collection[Node]) -> TaskError | None:
    """The error for a `device_model` that no device of these nodes is."""
    if needs.device_model is None:
        return None
    devices = [one for node in nodes for one in node.profile.devices if needs.device_type in (None, one.type)]
    if any(matches_model(needs.device_model, full_model(device)) for device in devices):
        return None
    accelerators = [device for device in devices if device.type != "cpu"]
    models = sorted({device.model for device in accelerators or devices if device.model})
    known = ", ".join(map(quoted, models[:_MODELS_LISTED])) or "none"
    if len(models) > _MODELS_LISTED:
        known += f", and {len(models) - _MODELS_LISTED} more"
    if not all(device.model for device in accelerators):
        known += ". A declared device has the model that its agent gives it, as in --device gpu:2:A100"
    problem = f"no known {needs.device_type or 'device'} is of the model {quoted(needs.device_model)}"
    return TaskError("unplaceable", f"{problem}; the mesh has {known}")


def why_unfit(task: TaskState, slot: Slot, programs: Programs) -> str | None:
    """Why the slot could never run the task: it is of the wrong kind, or too small."""
    return mismatch(task, slot, programs) or shortfall(task, slot)


def mismatch(task: TaskState, slot: Slot, programs: Programs) -> str | None:
    """Why this is the wrong kind of place, whatever the task's size."""
    requires = task.traits.requires
    if requires == "replica":  # what the task needs is asked of the replica's device, not of this slot
        return _lacks_replica(task, slot.node)
    if why := _unwanted(task, slot):
        return why
    if requires == "function" and task.spec.entry not in slot.node.profile.functions:
        return f"has no function {quoted(task.spec.entry)}"
    return _lacks_kernel(task, slot, programs) if requires == "kernel" else None


def _lacks_kernel(task: TaskState, slot: Slot, programs: Programs) -> str | None:
    spec, device, profile = task.spec, slot.device, slot.node.profile
    if not device.opencl:
        return "has no OpenCL driver"
    if kernel := programs.added(spec):
        if programs.pick(task, device):
            return None
        if (index := kernel.variant_for(device)) is not None:
            return f"has a variant of {quoted(spec.entry)} that {task.bound.exceeded[index]}"
        if device.is_board:
            return f"is the board {quoted(device.board)}, for which {quoted(spec.entry)} has no binary"
        return f"suits no variant of the kernel {quoted(spec.entry)}"
    if device.is_board:
        return "is a board, which runs only the binaries of added kernels (edgesched kernel add)"
    if spec.source is None and spec.entry not in profile.kernels:
        return f"has no library kernel {quoted(spec.entry)}"
    return None


def _lacks_replica(task: TaskState, node: Node) -> str | None:
    spec, profile, serving = task.spec, node.profile, node.serving()
    devices = [device for device in profile.devices if (spec.entry, device.id) in serving]
    if not devices:
        return f"is on a node with no ready replica of {quoted(spec.entry)}"
    reasons = [unwanted(spec.needs, device, profile) for device in devices]
    return None if None in reasons else f"has a replica that {reasons[0]}"


def model_refusal(spec: Task, nodes: Collection[Node], models: Mapping[str, Model]) -> TaskError | None:
    """A model task may wait for a replica, so only this refuses it."""
    model = models.get(spec.entry)
    if model and not model.versions:
        return TaskError("not_found", f"the model {quoted(spec.entry)} was removed")
    if model is None:
        hint = suggestion(spec.entry, [name for name, other in models.items() if other.versions])
        return TaskError("not_found", f"no model {quoted(spec.entry)} is deployed{hint}")
    reasons = []
    for profile in (node.profile for node in nodes):
        for device in profile.devices:
            why = unwanted(spec.needs, device, profile)
            if why is None and unwanted(model.versions[0].needs, device, profile):
                why = "is not where the model was deployed to run"
            if why is None:
                return None
            reasons.append(f"{device.id} {why}")
    return unknown_model(spec.needs, nodes) or TaskError(
        "unplaceable", f"no known node can run this task: {'; '.join(reasons[:4])}"
    )


def names_device(needs: Needs) -> bool:
    return bool(
        needs.device_type or needs.device_model or needs.device_id or needs.count or needs.device_memory_bytes
    )


def asks_for_devices(needs: Needs) -> bool:
    """Of a command, for which a node's CPU is its cores, and not a device to hold."""
    if needs.device_type == "cpu" or _CPU_ID.fullmatch(needs.device_id or ""):
        return False
    return names_device(needs)


def devices_for(needs: Needs, profile: Profile, *, cards_only: bool) -> list[Device] | None:
    """The accelerators that suit a command. None if the node does not."""
    suited = [device for device in profile.devices if unwanted(needs, device, profile) is None]
    if not asks_for_devices(needs):
        return [] if suited else None
    suited = [one for one in suited if one.type != "cpu" and one.memory_bytes >= needs.device_memory_bytes]
    suited = [one for one in suited if not (cards_only and one.is_integrated)]
    return (_usable_together(suited, needs) if (needs.count or 1) > 1 else suited) or None


def _usable_together(devices: list[Device], needs: Needs) -> list[Device]:
    """A program sees one maker's GPUs, and one MIG slice. So several slices must be asked for by name."""
    by_maker: dict[str, list[Device]] = {}
    for device in devices:
        if needs.device_model or not is_slice(device.model):
            by_maker.setdefault(device.vendor or "nvidia", []).append(device)
    return max(by_maker.values(), key=len, default=[])


def command_lack(task: TaskState, profile: Profile) -> str | None:
    """Why a node could never run one member."""
    needs, demand = task.spec.needs, task.bound.demand
    if why := unwanted(Needs(node=needs.node, labels=needs.labels), profile.devices[0], profile):
        return f"is not {quoted(needs.node)}" if needs.node not in (None, profile.name) else why
    if why := _unconfined(task, profile):
        return why
    devices = devices_for(needs, profile, cards_only=task.bound.needs_card)
    wanted = math.ceil(needs.count or 1) if demand.count else 0
    if devices is None or len(devices) < wanted:
        what = needs.device_id or needs.device_model or needs.device_type or "accelerator"
        size = f" with {size_text(needs.device_memory_bytes)}" if needs.device_memory_bytes else ""
        if len(devices_for(replace(needs, count=1), profile, cards_only=False) or ()) >= wanted > 0:
            size += " that one program can use (whole cards of one maker, and no integrated GPU)"
        return f"has {len(devices or ())} of {quoted(what)}{size}, and the task needs {wanted or 1}"
    return _host_shortfall(demand.memory_bytes, demand.cpus, profile)


def could_take(task: TaskState, profile: Profile) -> list[Device]:
    """The accelerators of a node that a command could be given, if they were free."""
    devices = devices_for(task.spec.needs, profile, cards_only=task.bound.needs_card)
    return devices if devices and not command_lack(task, profile) else []


def command_refusal(task: TaskState, nodes: Collection[Node]) -> TaskError | None:
    lacks, able, size = {}, 0, task.spec.gang_size
    if (name := task.spec.needs.node) is not None and size == 1:
        named = next((node for node in nodes if node.name == name), None)
        if named and command_lack(task, named.profile) is None:
            return None
    for node in nodes:
        if why := command_lack(task, node.profile):
            lacks[node.name] = why
        elif (able := able + 1) >= size:
            return None
    reasons = [f"{name} {why}" for name, why in sorted(lacks.items())[:4]]
    text = f"no known node can run this task: {'; '.join(reasons)}"
    if size > 1:
        text = "; ".join([f"a gang of {size} needs as many nodes, and {able} could take a member", *reasons])
    return unknown_model(task.spec.needs, nodes) or TaskError("unplaceable", text)


def shortfall(task: TaskState, slot: Slot) -> str | None:
    """Why it is too small, even when idle."""
    demand, device, profile = task.bound.demand, slot.device, slot.node.profile
    if demand.count > 1:
        return f"is one device, and the task asks for {demand.count:g}; a kernel or function runs on one"
    if demand.device_memory_bytes > device.memory_bytes:
        has = size_text(device.memory_bytes) if device.memory_bytes else "an unknown amount"
        return f"has {has} of device memory, and the task needs {size_text(demand.device_memory_bytes)}"
    if task.bound.largest_bytes > device.max_buffer_bytes:
        most, needed = size_text(device.max_buffer_bytes), size_text(task.bound.largest_bytes)
        return f"can allocate {most} of memory in one buffer, and the task needs {needed}"
    host_bytes = demand.memory_bytes + (demand.device_memory_bytes if device.shares_host_memory else 0)
    return _host_shortfall(host_bytes, demand.cpus, profile)


def _host_shortfall(memory_bytes: int, cpus: float, profile: Profile) -> str | None:
    if memory_bytes > profile.memory_bytes:
        return (
            f"has {size_text(profile.memory_bytes)} of memory, and the task needs {size_text(memory_bytes)}"
        )
    if cpus > profile.cpus:
        return f"has {profile.cpus} cpus, and the task needs {cpus:g}"
    return None


def refusal(task: TaskState, nodes: Collection[Node], programs: Programs) -> TaskError:
    """The error for a task that none of these nodes could run."""
    spec = task.spec
    kernels = {kernel for node in nodes for kernel in node.profile.kernels}
    kernels.update(name for name, kernel in programs.kernels.items() if kernel.variants)
    if spec.traits.requires == "kernel" and spec.source is None and spec.entry not in kernels:
        if spec.entry in programs.kernels:
            return TaskError("not_found", f"the kernel {quoted(spec.entry)} was removed from the library")
        return TaskError(
            "not_found",
            f"the task has no source, and the library has no kernel {quoted(spec.entry)}"
            + suggestion(spec.entry, kernels),
        )
    functions = {function for node in nodes for function in node.profile.functions}
    if spec.traits.requires == "function" and spec.entry not in functions:
        return TaskError(
            "unplaceable",
            f"no node registers the function {quoted(spec.entry)} (agent --function NAME=module:callable)"
            + suggestion(spec.entry, functions),
        )
    if error := unknown_model(spec.needs, nodes):
        return error
    slots = [slot for node in nodes for slot in slots_for(task, node)]
    wrong = {slot: mismatch(task, slot, programs) for slot in slots}
    # The near misses say the most.
    slots.sort(key=lambda slot: (wrong[slot] is not None, _unwanted(task, slot) is not None))
    reasons = [f"{slot.device.id} {wrong[slot] or shortfall(task, slot)}" for slot in slots[:4]]
    more = f"; and {len(slots) - 4} more" if len(slots) > 4 else ""
    return TaskError("unplaceable", f"no known node can run this task: {'; '.join(reasons)}{more}")
