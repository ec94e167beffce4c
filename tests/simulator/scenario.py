"""Plays a scenario: a history that a text file spells out, with the transcript that it must give.

In a file in `scenarios/`, `#` begins a comment, and the lines indented under a command are its transcript:

    start a b
        a coordinates
    submit t node=b runs=2
        t starts on b
        client: t accepted

The commands are the public methods of `Script`. Half a second passes after each, unless the next is `until`.
The checker watches throughout, and the last command, `settle`, audits the end.

    python -m tests.simulator.scenario FILE             prints the file, with the transcript that it gives now
    python -m tests.simulator.scenario --trace FILE     prints every message too
    python -m tests.simulator.scenario --rewrite FILE   saves that transcript in the file
"""

import argparse
import random
from collections.abc import Callable, Sequence
from itertools import count, permutations
from pathlib import Path
from typing import Any

from edgesched._protocol import wire
from edgesched._protocol.records import Drain
from edgesched._spec import limits
from edgesched._spec.task import Needs, Task
from edgesched_coordinator.ledger.rows import read
from tests.simulator.checks.audit import check_counts, check_promises
from tests.simulator.checks.checker import Checker
from tests.simulator.client import Client
from tests.simulator.history import await_quiet, small_limits
from tests.simulator.network import Link
from tests.simulator.node.agent import Agent
from tests.simulator.operator import Operator
from tests.simulator.site import Site
from tests.simulator.timeline import Timeline, Violation

KNOWN_FAILURE = "# Known failure: "  # then the line that goes wrong. The transcript is the one that is due.
_INDENT = "    "
_PAUSE_S = 0.5
_STEP_S = 0.1
_TIMEOUT_S = 150.0


class _NoChance(random.Random):
    """Takes the first of every choice and the middle of every range, so nothing goes wrong unasked."""

    def __init__(self) -> None:
        super().__init__(0)
        self._numbers = count(1)

    def random(self) -> float:
        return 0.5

    def choice(self, options: Sequence[Any]) -> Any:
        return options[0]

    def getrandbits(self, bits: int) -> int:
        """Each coordinator numbers its attempts from one of these."""
        return next(self._numbers) % (1 << bits)


class _Narrator(Checker):
    """A checker that also keeps the transcript."""

    def __init__(self, site: Site) -> None:
        super().__init__(site.timeline, list(site.disks.values()))
        self.gpus = site.checker.gpus
        self.lines: list[str] = []
        self._told: set[tuple[str, Link | None]] = set()

    def started(self, assign: wire.Assign) -> None:
        launch = assign.launch
        nodes = " and ".join(member.node for member in launch.members) if launch else _node(assign)
        verb = "resumes from its checkpoint" if launch and launch.checkpoint else "starts"
        self.lines.append(f"{assign.task.id} {verb} on {nodes}")
        super().started(assign)

    def ended(self, assign: wire.Assign, finished: wire.Finished) -> None:
        how = "is preempted" if finished.preempted else "is stopped" if finished.failure else "ends"
        early = ", before it began" if finished.exit and finished.exit.code is None else ""
        self.lines.append(f"{assign.task.id} {how} on {_node(assign)}{early}")
        super().ended(assign, finished)

    def stepped_down(self, name: str, successor: str) -> None:
        self.lines.append(f"{name} steps down for {successor}")
        super().stepped_down(name, successor)

    def overhear(self, link: Link, message: object) -> None:
        if isinstance(message, wire.Welcome) and link.peer.process is link.process:
            self._once(f"{link.process.name} coordinates", link)
        elif isinstance(message, wire.Ended) and message.report.state != "running":
            report = message.report
            self._once(f"client: {report.id} {report.error.code if report.error else report.state}")

    def take(self) -> list[str]:
        """The client's lines come last, since it matters little whether a node or a client hears first."""
        lines, self.lines = self.lines, []
        return sorted(lines, key=lambda line: line.startswith("client"))

    def _once(self, line: str, link: Link | None = None) -> None:
        if (line, link) not in self._told:
            self._told.add((line, link))
            self.lines.append(line)


class Script:
    """Each node has a CPU and one GPU. The one client is on the first node, unless `client` moves it."""

    def __init__(self, names: str, trace: Callable[[str], None] | None) -> None:
        self._timeline = Timeline(0, trace)
        self._timeline.random = _NoChance()
        self._site = site = Site(self._timeline, names, shared=True, brisk=False)
        self._narrator = site.checker = _Narrator(site)
        site.network.deliver = self._deliver
        self._clients: list[Client] = []
        self._holds: dict[tuple[str, str], type] = {}  # by path, the type of message that begins the hold
        self._held: dict[tuple[str, str], list[tuple[Link, object]]] = {}
        self.client(names[0])

    def __call__(self, command: str, *, pause: bool) -> list[str]:
        """Carries out one line, such as `submit t node=b`, and returns its transcript."""
        verb, *words = command.split()
        options = dict(word.split("=") for word in words if "=" in word)
        try:
            getattr(self, verb)(*(word for word in words if "=" not in word), **options)
            self.wait(str(_PAUSE_S if pause else 0))
        except Violation as violation:
            return [*self._narrator.take(), f"VIOLATION {violation}"]
        return self._narrator.take()

    # Work

    def client(self, node: str) -> None:
        """Later requests come from a new client on this node. Like the SDK, each resends until it is told."""
        self._clients.append(Client(self._site, f"client{len(self._clients)}", "S", [], node))

    def submit(
        self,
        task_id: str,
        *,
        node: str | None = None,
        runs: str = "0.01",
        retries: str = "0",
        gang: str = "1",
        after: str = "",
    ) -> None:
        """A command that takes a whole GPU on each of its `gang` nodes. Each attempt `runs` for seconds."""
        self._site.durations_s[task_id] = float(runs)
        needs = Needs(device_type="gpu", count=1.0, node=node)
        how = {"retries": int(retries), "gang_size": int(gang), "durable": True, "min_runtime_s": 0.0}
        self._clients[-1].submit(
            Task(task_id, "command", "f", argv=("f",), needs=needs, after=tuple(after.split()), **how)
        )

    def save(self, task_id: str) -> None:
        """Each of its ranks saves a checkpoint, and runs on."""
        for agent in self._site.agents.values():
            agent.runner.save(task_id)

    def cancel(self, task_id: str) -> None:
        self._clients[-1].cancel(task_id)

    def drain(self, *nodes: str, via: str | None = None) -> None:
        """Preempts what runs on them, and keeps work away. `via` names one of several coordinators."""
        for node in nodes:
            Operator(self._site).publish("drain", Drain(node, True), via)

    def undrain(self, *nodes: str, via: str | None = None) -> None:
        for node in nodes:
            Operator(self._site).publish("undrain", Drain(node, False), via)

    def forget(self, node: str) -> None:
        """At every coordinator."""
        for via in list(self._site.agents):
            Operator(self._site).forget(node, via)

    def explain(self, task_id: str) -> None:
        """Why it waits, as each coordinator has it."""
        for name, agent in self._site.agents.items():
            if agent.leader:
                view = agent.leader.scheduler.explain(("S", task_id), agent.process.now).task
                self._narrator.lines.append(f"{name}: {view.reason or view.state}")

    def attempts(self, task_id: str) -> None:
        """How many its result counts, on the coordinator's disk."""
        row = next(agent.disk.rows["S", task_id] for agent in self._site.agents.values() if agent.leader)
        self._narrator.lines.append(f"{task_id}: {read(row).report.attempts}")

    # Faults

    def start(self, *nodes: str) -> None:
        """Starts their agents, the most senior first. A mesh that was wholly down is left time to form."""
        was_down = not self._site.agents
        for node in nodes:
            Agent(self._site, node)
            self.wait("0.01")
        self.wait("1" if was_down else "0")

    def kill(self, *nodes: str) -> None:
        for node in nodes:
            self._site.agents[node].crash(power=False)

    def freeze(self, node: str, seconds: str) -> None:
        """Its agent stands still for so long, while the scenario goes on."""
        self._site.agents[node].process.stall(float(seconds), suspended=False)

    def isolate(self, *nodes: str) -> None:
        """Partitions these nodes from the rest."""
        paths = permutations(self._site.names, 2)
        self._site.network.cut.update(path for path in paths if (path[0] in nodes) != (path[1] in nodes))

    def heal(self) -> None:
        """Ends every partition."""
        self._site.network.mend(list(self._site.network.cut.elements()))

    def hold_link(self, sender: str, receiver: str, *, at: str = "") -> None:
        """Delays messages, from the first of the type `at` onwards."""
        self._holds[sender, receiver] = getattr(wire, at) if at else object

    def release_link(self, sender: str, receiver: str) -> None:
        del self._holds[sender, receiver]
        for link, message in self._held.pop((sender, receiver), ()):
            link.process.after(0.0, link.receive, message)

    def reset_link(self, sender: str, receiver: str) -> None:
        """Breaks the connection that was held, so that its messages are lost."""
        del self._holds[sender, receiver]
        for link in dict.fromkeys(link for link, _ in self._held.pop((sender, receiver))):
            link.sever()

    def hold_disk(self, node: str) -> None:
        """Its ledger finishes no write, and no read for an offer."""
        self._site.disks[node].held = []

    def release_disk(self, node: str) -> None:
        disk = self._site.disks[node]
        held, disk.held = disk.held, None
        for work in held:
            work()

    def wipe_disk(self, node: str) -> None:
        self._site.replace_disk(node)

    def fill_disk(self, node: str) -> None:
        self._site.disks[node].full = True

    def free_disk(self, node: str) -> None:
        self._site.disks[node].full = False

    def fail_disk(self, node: str) -> None:
        """Its ledger can be neither read nor written."""
        self._site.disks[node].failing = True

    def mend_disk(self, node: str) -> None:
        self._site.disks[node].failing = False

    # Time

    def wait(self, seconds: str) -> None:
        end = self._timeline.now + float(seconds)
        while self._timeline.now < end:
            until = min(end, self._timeline.now + _STEP_S)
            self._narrator.trouble(self._troubled(), until)
            self._timeline.run_until(until)

    def until(self, *words: str) -> None:
        """Waits for a line of the transcript that begins with these words."""
        give_up_at = self._timeline.now + _TIMEOUT_S
        while not any(line.startswith(" ".join(words)) for line in self._narrator.lines):
            if self._timeline.now > give_up_at:
                raise Violation("until", "it never happened")
            self.wait(str(_STEP_S))

    def settle(self) -> None:
        """Undrains every node, waits for one coordinator and no work left, and audits the ledger."""
        await_quiet(self._site, self._clients)
        check_promises(self._site, destroyed=False)
        check_counts(self._site)

    def _troubled(self) -> set[str]:
        site = self._site
        names = {name for path in (*site.network.cut, *self._held) for name in path}
        names.update(name for name, disk in site.disks.items() if disk.full or disk.held is not None)
        return names | set(site.names) - {name for name, one in site.agents.items() if one.process.running}

    def _deliver(self, link: Link, message: object) -> None:
        path = (link.peer.process.name, link.process.name)
        if path in self._held or isinstance(message, self._holds.get(path, ())):
            self._held.setdefault(path, []).append((link, message))
            return
        if not link.closed:
            self._narrator.overhear(link, message)
        link.receive(message)


def play(text: str, trace: Callable[[str], None] | None = None) -> str:
    """The scenario's text, with the transcript that it gives now. A violation ends it."""
    lines = [line for line in text.splitlines() if not line.startswith(_INDENT)]
    commands = [line.partition("#")[0].strip() for line in lines]
    names = {name for command in commands if command.startswith("start ") for name in command.split()[1:]}
    if commands[-1] != "settle":
        raise ValueError("a scenario must end with settle")
    script, played = Script("".join(sorted(names)), trace), []
    with small_limits(limits.WAITING_TASKS, limits.CACHED_RESULTS):
        for line, command, following in zip(lines, commands, [*commands[1:], ""], strict=True):
            played.append(line)
            if not command:
                continue
            if trace:
                trace(f"> {command}")
            played += (_INDENT + one for one in script(command, pause=not following.startswith("until")))
            if played[-1].startswith(f"{_INDENT}VIOLATION"):
                break
    return "\n".join(played) + "\n"


def _node(assign: wire.Assign) -> str:
    return assign.device.partition("/")[0]


def main() -> None:
    parser = argparse.ArgumentParser(description="Plays scenarios of the fault simulator.")
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--trace", action="store_true", help="print every message too")
    parser.add_argument("--rewrite", action="store_true", help="save each transcript in its file")
    options = parser.parse_args()
    for file in options.files:
        text = file.read_text()
        played = play(text, print if options.trace else None)
        if not options.rewrite:
            print(played)
        elif KNOWN_FAILURE in text or "VIOLATION" in played:
            print(f"{file} is left as it is, since it fails or is a known failure")
        else:
            file.write_text(played)


if __name__ == "__main__":
    main()
