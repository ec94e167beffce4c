"""A user who puts, deletes and puts again a few contents, and runs tasks with large outputs."""

from functools import partial

from edgesched._errors import TaskError
from edgesched._protocol.data import Holding
from edgesched._protocol.records import OPERATOR_SERVICE
from edgesched._protocol.wire import ChooseHolders
from edgesched._spec.task import Arg, Task
from edgesched_coordinator import events
from edgesched_coordinator.effects import Answer
from tests.simulator.checks.data import TTL_S
from tests.simulator.client import Client
from tests.simulator.node.agent import Agent
from tests.simulator.node.leader import Leader
from tests.simulator.node.store import BLOB_BYTES, LARGE
from tests.simulator.site import Site

_CONTENTS = [f"{number:032x}" for number in range(100, 103)]


class DataUser:
    """A request that a fault cuts short is not sent again, so it may or may not have taken effect."""

    def __init__(self, site: Site) -> None:
        self.client = Client(site, "w", "U", [])
        self._site, self._checks, self._random = site, site.checker.data, site.timeline.random
        self._last_delete: dict[str, float] = {}  # by ref: when one was last asked for
        self._doubtful: set[str] = set()  # a deletion that was never answered may yet take effect
        self._deleted_by: dict[str, Leader] = {}
        self._tasks = 0
        for agent in (one for one in site.agents.values() if one.leader):
            for digest in _CONTENTS:
                self._put(agent, digest)

    def act(self) -> None:
        site, choice = self._site, self._random.choice
        leaders = [
            one for one in site.agents.values() if one.leader and one.leader.is_open and one.process.running
        ]
        deed = choice((self._put, self._put, self._delete, self._delete, None, None))
        if deed is None:
            self._submit()
        elif leaders:
            deed(choice(leaders), choice(_CONTENTS))

    def _submit(self) -> None:
        choice, self._tasks = self._random.choice, self._tasks + 1
        maker = f"{LARGE}{self._tasks}"
        self.client.submit(Task(maker, "function", "f", retries=choice((0, 2))))
        if self._site.timeline.chance(0.5):
            args = (Arg("in", None, None, ref=f"{maker}/0"),)
            self.client.submit(
                Task(f"reads{self._tasks}", "function", "f", args=args, durable=choice((True, False)))
            )

    def _put(self, coordinator: Agent, digest: str) -> None:
        site, leader, choice, ref = self._site, coordinator.leader, self._random.choice, f"data-{digest}"
        if not leader.members:
            return
        wanted = ChooseHolders(choice(sorted(leader.members)), choice((2, 2, 1)), BLOB_BYTES, or_fewer=True)
        try:
            node = leader.scheduler.choose_holders(wanted, None)[0].node
        except TaskError:
            return
        holder = site.agents.get(node)
        if holder is None or holder.disk.full or not holder.process.running:
            return
        version = leader.scheduler.next_version(leader.epoch, ref, coordinator.process.now)
        how = {"ttl_s": choice((None, TTL_S)), "copies": wanted.copies, "version": version, "home": node}
        site.timeline.note("put", node, f"{ref} {how}")
        holder.runner.store.hold(Holding(ref, "default", digest, BLOB_BYTES, "bytes", (BLOB_BYTES,), **how))
        then = partial(self._stored, leader, ref, site.timeline.now, coordinator.name, node, wanted.copies)
        request = events.AwaitCopies(OPERATOR_SERVICE, ref, version)
        coordinator.process.after(2 * site.network.delay_s(), self._ask, coordinator, leader, request, then)

    def _ask(self, coordinator: Agent, leader, request, then) -> None:
        if coordinator.leader is leader:
            leader.ask(request, then)

    def _stored(
        self, leader: Leader, ref: str, since: float, coordinator: str, node: str, copies: int, answer: Answer
    ) -> None:
        if answer.error or ref in self._doubtful or self._last_delete.get(ref, -1.0) >= since:
            return
        # On two sides of a split, a put and a deletion of the same content have no order.
        if ref in self._checks.deleted and self._deleted_by[ref] is leader:
            self._site.timeline.counts["put again after a deletion"] += 1
            self._checks.released.discard(ref)
        self._checks.acknowledged(ref, since, coordinator, node, copies)

    def _delete(self, coordinator: Agent, digest: str) -> None:
        leader, ref = coordinator.leader, f"data-{digest}"
        known = leader.inside.cluster.catalog.known(ref, coordinator.process.now)
        if known is None or ref in self._doubtful:
            return
        self._site.timeline.note("delete", coordinator.name, ref)
        self._checks.released.add(ref)
        self._doubtful.add(ref)
        self._last_delete[ref], self._deleted_by[ref] = self._site.timeline.now, leader
        leader.ask(events.DeleteData(OPERATOR_SERVICE, ref), partial(self._deleted, ref, known.version))

    def _deleted(self, ref: str, version: int, answer: Answer) -> None:
        if not answer.error:
            self._doubtful.remove(ref)
            if any(name not in self._site.agents for name in self._checks.holders(ref)):
                self._site.timeline.counts["deleted while a holder was down"] += 1
            self._checks.was_deleted(ref, version)
