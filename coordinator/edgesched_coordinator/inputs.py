"""Whether the mesh has what a task needs: its data, its kernel's file, its checkpoint and a device."""

from collections.abc import Callable

from edgesched._data import Holding
from edgesched._errors import TaskError
from edgesched._records import Service
from edgesched._task import Task
from edgesched._text import quoted
from edgesched._wire import Discard
from edgesched_coordinator import binding, fit
from edgesched_coordinator.effects import Effect, Send
from edgesched_coordinator.entry import Entry
from edgesched_coordinator.placement import Placement
from edgesched_coordinator.score import Facts


class _NotYet(Exception):
    """The data is missing, but a node that may hold it could still return."""


class Inputs:
    def __init__(self, facts: Facts, placement: Placement, emit: Callable[[Effect], None]) -> None:
        self._facts = facts
        self._placement = placement
        self._emit = emit

    def look_up(self, service: Service, ref: str) -> Holding:
        """Another account's data is as absent as data that never was."""
        holding = self._facts.catalog.holding(ref)
        if holding and service.reaches(holding.account):
            return holding
        if down := sorted(name for name, node in self._facts.nodes.items() if not node.up):
            names = ", ".join(down[:8])
            raise TaskError("data_lost", f"no node that is up holds {quoted(ref)}; down: {names}")
        raise TaskError("not_found", f"there is no data {quoted(ref)}; it may have expired or been deleted")

    def check(self, entry: Entry, now: float, *, accepted: bool = False) -> bool:
        """Whether a blocked task can be queued. Raises TaskError if it never could."""

        def look_up(ref: str) -> Holding:
            if self._facts.catalog.holding(ref) is None and now < self._facts.expects_nodes_until():
                raise _NotYet
            return self.look_up(entry.service, ref)

        ready = not entry.awaited
        if ready:
            try:
                binding.bind_data(entry, look_up)
            except _NotYet:
                ready = False
            except TaskError as error:
                if accepted and error.code == "not_found":  # it was accepted with that data
                    raise TaskError("data_lost", error.message) from None
                raise
        binding.measure(entry)
        if fit.needs_card(entry, self._facts.nodes.values()) != entry.needs_card:
            entry.needs_card, entry.lane = not entry.needs_card, None
        self._facts.programs.rule_out(entry)
        if refusal := self._placement.refusal(entry):
            raise refusal
        if ready and self._placement.lacks_file(entry):
            if now < self._facts.expects_nodes_until():
                return False
            name = quoted(entry.task.entry)
            raise TaskError(
                "data_lost", f"no node that is up holds the file of the kernel {name}; add it again"
            )
        if ready and self.lacks_checkpoint(entry):
            if now < self.awaited_until(entry):
                return False
            raise TaskError("data_lost", "no node that is up holds the task's checkpoint")
        return ready

    def awaited_until(self, entry: Entry) -> float:
        """How long a task that is not ready waits for a node to come back with what it lacks."""
        return max(self._facts.expects_nodes_until(), entry.fits_by * self.lacks_checkpoint(entry))

    def moved_for(self, entry: Entry, task: Task) -> list[Holding]:
        """The arrays that the SDK moved for this task alone."""
        held = (self._facts.catalog.holding(arg.ref) for arg in task.args if arg.ref)
        return [
            h for h in held if h and h.purpose in ("input", "scratch") and entry.service.reaches(h.account)
        ]

    def lacks_checkpoint(self, entry: Entry) -> bool:
        return any(one and not self._facts.catalog.copies(one.digest) for one in entry.career.checkpoints)

    def delete(self, holding: Holding) -> None:
        for node in sorted(self._facts.catalog.copies(holding.digest)):
            self._emit(Send(node, Discard(holding.ref, holding.digest)))
        self._facts.catalog.drop_ref(holding.ref)
