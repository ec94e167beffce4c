"""An operator who deploys, rolls back and removes models, with the requests that the leader makes of it."""

from functools import partial
from itertools import count

from msgspec.structs import replace

from edgesched._errors import TaskError
from edgesched._protocol import wire
from edgesched._spec.limits import MIB
from edgesched._spec.models import Model, ModelFile, Version
from edgesched._spec.task import Needs
from edgesched_coordinator import events
from edgesched_coordinator.data.replication import version_files
from edgesched_coordinator.effects import Answer
from tests.simulator.node.leader import Leader
from tests.simulator.node.serving import Build
from tests.simulator.site import MODELS, Site
from tests.simulator.timeline import Violation

Change = wire.DeployModel | wire.RollBackModel | wire.RemoveModel
_AGAIN_S = 0.5
_ON_BOTH_SIDES = "p"


class Deployer:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._random = site.timeline.random
        self._tokens = count()
        self._open: dict[str, tuple[Change, Leader | None]] = {}  # by model: one change at a time, and where
        self._staged: dict[str, events.Stage[Model]] = {}
        self._split: list[Leader] = []  # those that `deploy_if_split` has been to

    def unfinished(self) -> Violation | None:
        return Violation("quiet", f"the changes of {sorted(self._open)} do not end") if self._open else None

    def act(self) -> None:
        name, draw = self._random.choice(MODELS), self._random.random()
        if draw < 0.6:
            self.deploy(name)
        else:
            self._change((wire.RollBackModel if draw < 0.88 else wire.RemoveModel)(name, self._token(name)))

    def deploy(self, name: str) -> None:
        self._change(wire.DeployModel(name, self._draw_version(self._token(name))))

    def deploy_if_split(self) -> None:
        """Called often. Each side of a split gets a version of one model, which loads at once."""
        leaders = self._leaders()
        untried = [leader for leader in leaders if leader not in self._split]
        if len(leaders) > 1 and untried and _ON_BOTH_SIDES not in self._open:
            drawn = self._draw_version(self._token(_ON_BOTH_SIDES))
            version = replace(drawn, needs=Needs(device_type="cpu"), replicas=1)
            self._site.builds[version.files[0].digest] = Build(150 * MIB, 0.1, ())
            self._split.append(untried[0])
            self._change(wire.DeployModel(_ON_BOTH_SIDES, version), untried[0])

    def remove_all(self) -> None:
        for leader in self._leaders():
            for name, model in list(leader.inside.cluster.models.items()):
                if model.versions:
                    self._change(wire.RemoveModel(name, self._token(name)))

    def _token(self, name: str) -> str:
        return f"{name}{next(self._tokens)}"

    def _change(self, change: Change, first: Leader | None = None) -> None:
        if change.name not in self._open:
            self._open[change.name] = change, None
            self._follow(change, first)
        else:
            self._site.timeline.at(self._site.timeline.now + _AGAIN_S, None, self._change_if_stormy, change)

    def _change_if_stormy(self, change: Change) -> None:
        if self._site.is_stormy:
            self._change(change)

    def _draw_version(self, token: str) -> Version:
        choice = self._random.choice
        file = ModelFile("model.onnx", token.encode().hex().zfill(32), choice((1000, MIB)))
        fails_on = choice((*[()] * 10, ("gpu",), ("gpu", "cpu")))
        self._site.builds[file.digest] = Build(choice((150, 256)) * MIB, choice((0.1, 0.1, 0.9)), fails_on)
        needs = Needs(device_type=choice((None, None, "gpu", "gpu", "cpu")))
        return Version(token=token, files=(file,), needs=needs, replicas=choice((None, None, 1, 1, 2, 3)))

    def _leaders(self) -> list[Leader]:
        agents = self._site.agents.values()
        return [one.leader for one in agents if one.leader and one.leader.is_open and one.process.running]

    def _is_open(self, change: Change, leader: Leader | None) -> bool:
        return self._open.get(change.name) == (change, leader)

    def _follow(self, change: Change, first: Leader | None = None) -> None:
        """Like the CLI, it sends the change again when its coordinator is gone."""
        ours, leader = self._open.get(change.name, (None, None))
        if ours is not change:
            return
        timeline = self._site.timeline
        timeline.at(timeline.now + _AGAIN_S, None, self._follow, change)
        if leader and any(agent.leader is leader for agent in self._site.agents.values()):
            may_give_up = change.name in self._staged and self._site.is_stormy and leader in self._leaders()
            if may_give_up and timeline.chance(0.05):
                self._end(change, leader, "deploy given up")
        elif leaders := self._leaders():
            if leader:
                timeline.note("change of a model sent again", "operator", change.name)
            self._staged.pop(change.name, None)
            self._open[change.name] = change, (leader := first or self._random.choice(leaders))
            self._upload(change, leader)
            leader.ask(events.AwaitMembers(), partial(self._begin, change, leader))

    def _upload(self, change: Change, leader: Leader) -> None:
        (agent,) = (agent for agent in self._site.agents.values() if agent.leader is leader)
        for file in version_files(change.version) if isinstance(change, wire.DeployModel) else ():
            agent.runner.store.hold(file.holding)

    def _begin(self, change: Change, leader: Leader, _: Answer) -> None:
        if not self._is_open(change, leader):
            return
        try:
            model = leader.scheduler.model_after(change)
        except TaskError as error:
            self._end(change, leader, f"change of a model refused: {error.code}")
            return
        if model is None:
            self._end(change, leader, "change of a model already made")
        elif model.versions:
            self._staged[change.name] = stage = events.Stage(model)
            before = leader.registry.value(Model, model.name)
            leader.ask(stage, partial(self._publish, change, leader, before))
        else:
            leader.record(model)
            self._end(change, leader, "model removed")

    def _publish(self, change: Change, leader: Leader, before: Model | None, answer: Answer) -> None:
        if not self._is_open(change, leader):
            return
        if answer.error:
            self._end(change, leader, f"deploy refused: {answer.error.code}", answer.error.message)
            return
        try:
            leader.registry.check_unchanged(Model, change.name, before)
        except TaskError:
            self._end(change, leader, "deploy overtaken by a merge")
            return
        leader.record(answer.value)
        deployed = "model redeployed" if len(answer.value.versions) > 1 else "model deployed"
        self._end(change, leader, deployed if isinstance(change, wire.DeployModel) else "model rolled back")

    def _end(self, change: Change, leader: Leader, what: str, why: str = "") -> None:
        self._site.timeline.note(what, "operator", f"{change.name} {why}")
        del self._open[change.name]
        if stage := self._staged.pop(change.name, None):
            leader.handle(events.Release(stage))
