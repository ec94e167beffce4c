"""Ties a task's refs to real data, and works out how large the task is. Only this module changes a spec."""

import math
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from edgesched._errors import TaskError
from edgesched._protocol.data import Holding
from edgesched._protocol.wire import Demand
from edgesched._spec.arguments import fit_shape, input_place
from edgesched._spec.dtypes import buffer_bytes, can_be_read_as, describe, size_bytes
from edgesched._spec.limits import MESSAGE_BYTES, MIB
from edgesched._spec.task import Arg, Input, Needs, Report, Task
from edgesched._text import size_text, split_output_ref
from edgesched_coordinator.costs.model import work_of
from edgesched_coordinator.placement.feasibility import asks_for_devices, names_device, needs_card
from edgesched_coordinator.state.capacity import MODEL_PLACES
from edgesched_coordinator.state.cluster_state import ClusterState
from edgesched_coordinator.tasks.state import TaskState

# A model task's inputs pass through its agent's memory, so large ones take more places.
_PLACE_BYTES = 4 * MIB


def prerequisites(spec: Task) -> set[str]:
    """The ids of the tasks that must succeed first."""
    ids = set(spec.after)
    for arg in spec.args:
        if arg.ref and (output := split_output_ref(arg.ref)):
            ids.add(output[0])
    return ids


def rename_prerequisite(task: TaskState, task_id: str, new_id: str) -> None:
    def renamed(arg: Arg) -> Arg:
        named = split_output_ref(arg.ref) if arg.ref else None
        return replace(arg, ref=f"{new_id}/{named[1]}") if named and named[0] == task_id else arg

    after = tuple(new_id if name == task_id else name for name in task.spec.after)
    task.spec = replace(task.spec, args=tuple(map(renamed, task.spec.args)), after=after)


def bind_output(task: TaskState, report: Report) -> bool:
    """Puts a finished task's outputs, or their refs, where this task names them.

    One that is stored apart only gives its type, until `with_outputs`. Returns whether any is.
    """
    spec = task.spec
    args, inputs, is_apart = list(spec.args), list(spec.inputs), False
    for index, arg in enumerate(args):
        named = split_output_ref(arg.ref) if arg.ref else None
        if named is None or named[0] != report.id:
            continue
        if named[1] >= len(report.outputs):
            problem = f"ref is {arg.ref}, but that task has {len(report.outputs)} outputs"
            raise TaskError("invalid", f"{_place(spec, index)}: {problem}")
        output = report.outputs[named[1]]
        size = size_bytes(output.dtype, output.shape)
        typed = _typed(arg, index, spec, output.dtype, output.shape, size)
        if output.data is None and output.ref is None:
            args[index], is_apart = typed, True
        else:
            args[index] = replace(typed, data=output.data, ref=output.ref)
        if inputs and output.tensor and inputs[index].shape is None:
            inputs[index] = Input(
                inputs[index].name, inputs[index].dtype or output.tensor[0], output.tensor[1]
            )
    if (
        sum(size_bytes(a.dtype, a.shape) for a in args if a.dtype and a.shape is not None and _is_inline(a))
        > MESSAGE_BYTES
    ):
        limit = size_text(MESSAGE_BYTES)
        raise TaskError("too_large", f"with the outputs that it names, the task is over {limit}; keep them")
    after = tuple(name for name in spec.after if name != report.id)
    task.spec = replace(spec, args=tuple(args), inputs=tuple(inputs), after=after)
    return is_apart


def with_outputs(spec: Task, reports: Mapping[str, Report]) -> Task:
    """As a node runs it: with the data of the outputs that it names. `reports` are whole, by id."""

    def filled(arg: Arg) -> Arg:
        named = split_output_ref(arg.ref) if arg.ref else None
        return replace(arg, data=reports[named[0]].outputs[named[1]].data, ref=None) if named else arg

    return replace(spec, args=tuple(map(filled, spec.args)))


def bind_data(task: TaskState, look_up: Callable[[str], Holding]) -> None:
    """Gives each stored input its dtype and shape. `look_up` raises for a ref that cannot be had."""
    task.bound.blobs = {
        arg.ref: look_up(arg.ref) for arg in task.spec.args if arg.ref and not _is_inline(arg)
    }
    if task.bound.blobs:
        spec = task.spec
        args = list(spec.args)
        for index, arg in enumerate(args):
            if held := task.bound.blobs.get(arg.ref or ""):
                args[index] = _typed(arg, index, spec, held.dtype, held.shape, held.size_bytes)
        task.spec = replace(spec, args=tuple(args))


def measure(task: TaskState) -> None:
    """Counts what is known: before binding, that leaves out the refs."""
    spec, needs = task.spec, task.spec.needs
    buffers = allocated = inline = outputs = kept = largest = inline_buffers = 0
    for arg in spec.args:
        if arg.dtype is None or arg.shape is None or arg.mode == "local":
            continue
        size = size_bytes(arg.dtype, arg.shape)
        if is_inline := _is_inline(arg):
            inline += size
        if arg.mode != "value":
            buffers += size
            allocated += buffer_bytes(size)
            largest = size if size > largest else largest
            if is_inline:
                inline_buffers += size
        if arg.keep:
            kept += size
        elif arg.mode in ("out", "inout"):
            outputs += size
    task.bound.inline_bytes, task.bound.inline_buffer_bytes = inline, inline_buffers
    task.bound.output_bytes, task.bound.kept_bytes = outputs, kept
    task.bound.work = work_of(task, max(math.prod(spec.global_size or (1,)), largest // 4))
    if task.traits.on_device:
        task.bound.largest_bytes = largest and buffer_bytes(largest)
        device_bytes = max(allocated, needs.device_memory_bytes)
        task.bound.demand = Demand(needs.count or 1.0, device_bytes, needs.cpus or 0.0, needs.memory_bytes)
    elif task.traits.forwarded:
        task.bound.demand = Demand(0.0, 0, 0.0, 0, min(1 + buffers // _PLACE_BYTES, MODEL_PLACES))
    elif task.traits.batch:  # in thousandths, as the arbiter counts
        thousandths = max(1, math.floor(min(needs.count or 1, 1) * 1000 + 1e-6))
        count = thousandths / 1000 if asks_for_devices(needs) else 0
        cpus = math.ceil(_cpus(needs, count) * 1000 - 1e-6) / 1000
        task.bound.demand = Demand(count, 0, cpus, needs.memory_bytes, exclusive=count > 0)
    else:
        count = (needs.count or 1.0) if names_device(needs) else 0.0
        memory_bytes = max(buffers, needs.memory_bytes)
        task.bound.demand = Demand(count, needs.device_memory_bytes, _cpus(needs, count), memory_bytes)


def rule_out(task: TaskState, cluster: ClusterState) -> None:
    """Notes which GPUs and which of its kernel's variants a measured task cannot use."""
    bound = task.bound
    limits = needs_card(task, cluster.nodes.values()), cluster.programs.exceeded(task.spec)
    if bound.exceeded or limits != (bound.needs_card, bound.exceeded):
        bound.needs_card, bound.exceeded = limits
        task.queue.key = None


def take_spec(task: TaskState, spec: Task) -> None:
    """As another coordinator has bound it."""
    task.spec = spec
    measure(task)


def drop_payload(task: TaskState) -> None:
    """A task that has ended keeps no arguments and no source. A command that failed may be retried."""
    spec = task.spec
    if task.traits.batch and task.report and task.report.state == "failed":
        return
    task.spec = replace(spec, args=(), inputs=(), options=(), argv=(), env={}, source=spec.source and "-")


def _is_inline(arg: Arg) -> bool:
    """Whether it will travel inside the task. An output that is not bound yet may."""
    return arg.data is not None or (arg.ref is not None and "/" in arg.ref)


def _cpus(needs: Needs, devices: float) -> float:
    """Even one that only waits is a process, so their number needs a bound."""
    return max(needs.cpus, 1 / 16) if needs.cpus is not None else 0.0 if devices else 1.0


def _place(spec: Task, index: int) -> str:
    return input_place(spec.inputs[index].name) if spec.inputs else f"args[{index}]"


def _typed(arg: Arg, index: int, spec: Task, dtype: str, shape: tuple[int, ...], size: int) -> Arg:
    where = _place(spec, index)
    if arg.dtype is not None and not can_be_read_as(dtype, arg.dtype):
        raise TaskError(
            "invalid", f"{where}: dtype is {describe(arg.dtype)}, but {arg.ref} holds {describe(dtype)}"
        )
    wanted = arg.dtype or dtype
    if wanted == "json" and spec.traits.arguments == "buffers":
        raise TaskError("invalid", f"{where}: a kernel cannot take {arg.ref}, which holds json")
    given = shape if arg.shape is None and wanted == dtype else arg.shape
    return replace(arg, dtype=wanted, shape=fit_shape(wanted, given, size, where))
