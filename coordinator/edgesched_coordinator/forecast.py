"""How long each device would take over a task that is only sketched: what the SDK splits an array by."""

from collections.abc import Callable

from edgesched._data import Holding
from edgesched._dtypes import size_bytes
from edgesched._records import Service
from edgesched._task import Task, program_key
from edgesched._views import ForecastView
from edgesched_coordinator import binding, fit
from edgesched_coordinator.entry import Entry
from edgesched_coordinator.rights import account_for
from edgesched_coordinator.score import Facts, score

_MOST_DEVICES = 64


def forecast(
    facts: Facts,
    service: Service,
    task: Task,
    look_up: Callable[[str], Holding],
    client_node: str | None,
    now: float,
) -> list[ForecastView]:
    """The quickest first. A ref with a shape stands for an array that the client has yet to send."""
    account = account_for(service, task)
    entry = Entry(service, account, task, b"", 0, (0, 0), now, client_node, program_key(task))
    unsent: dict[str, Holding] = {}
    for arg in task.args:
        if arg.ref and arg.dtype and arg.shape is not None and facts.catalog.holding(arg.ref) is None:
            size = size_bytes(arg.dtype, arg.shape)
            unsent[arg.ref] = Holding(arg.ref, account, arg.ref, size, arg.dtype, arg.shape)
    unsent_bytes = sum(held.size_bytes for held in unsent.values())
    binding.bind_data(entry, lambda ref: unsent.get(ref) or look_up(ref))
    binding.measure(entry)
    entry.needs_card = fit.needs_card(entry, facts.nodes.values())
    facts.programs.rule_out(entry)
    slots = [
        slot
        for node in facts.nodes.values()
        for slot in fit.slots_for(entry, node)
        if fit.mismatch(entry, slot, facts.programs) is None and fit.shortfall(entry, slot) is None
    ]
    if not slots:
        raise fit.refusal(entry, facts.nodes.values(), facts.programs)
    views = []
    for slot in slots:
        if slot.node.up and not slot.node.draining and not slot.suspicion.is_aside(now):
            predicted = score(entry, slot, facts, now)
            # A build is paid once, and would keep a device out of every call. An image may be paid each time.
            total_ms = predicted.total_ms - (0.0 if slot.device.is_board else predicted.term("warmup"))
            total_ms += facts.links.carry_ms(
                client_node or facts.links.coordinator, slot.node.name, unsent_bytes
            )
            needs = {"node": slot.node.name} if slot.host else {"device_id": slot.device.id}
            views.append(
                ForecastView(slot.device.id, needs, total_ms, facts.costs.is_measured(entry, slot.device))
            )
    return sorted(views, key=lambda view: view.total_ms)[:_MOST_DEVICES]
