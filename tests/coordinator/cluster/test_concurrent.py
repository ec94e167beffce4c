"""Records that are changed on nodes that are apart."""

import itertools
import random

import msgspec
import pytest
from msgspec.structs import replace

from edgesched._errors import TaskError
from edgesched._protocol.kernels import Kernel
from edgesched._protocol.records import Drain, Record, Rules, Service
from edgesched._spec.models import Model, ModelFile, Version
from edgesched._spec.policy import Policy
from edgesched_bitstreams.folder import read_folder
from edgesched_coordinator.cluster.concurrent import change_id, merged
from edgesched_coordinator.cluster.conflicts import chosen, conflict_view, conflict_warning
from edgesched_coordinator.cluster.registry import Registry
from edgesched_coordinator.data.replication import deployed_files
from edgesched_coordinator.deployments import versions
from edgesched_coordinator.state.cluster_state import ClusterState
from edgesched_coordinator.state.links import Links
from tests.support.devices.kernels import scaling_kernel

CAMERA = Service("camera", "default", ("source", "command"), "s1", "")


class Node(Registry):
    def __init__(self, name, records=()):
        super().__init__(records)
        self.name = name

    def write(self, value):
        self.merge([self.draft(value, self.name)])

    def deploy(self, token):
        version = Version(token=token, files=(ModelFile("model.onnx", token, 1),))
        self.write(versions.with_version(self.models(), "m", version))

    def models(self):
        return {model.name: model for model in self.values(Model)}

    def versions(self):
        return [(one.number, one.files[0].digest) for one in self.value(Model, "m").versions]

    def resolve(self, node):
        (change,) = (one for record in self.conflicts() for one in record.concurrent if one.writer == node)
        self.write(chosen(self.conflicts(), change_id(change)))


def split(*values):
    a = Node("a")
    for value in values:
        a.write(value)
    return a, Node("b", a.records())


def heal(a, b):
    ours = a.records()
    a.merge(b.records()), b.merge(ours)
    assert a.records() == b.records()


def change_at_random(node, draw, kind):
    token, service = f"{draw.getrandbits(32):x}", node.service("camera")
    if kind is Model:
        try:
            undo = draw.choice((None, None, None, versions.rolled_back, versions.removed))
            node.write(undo(node.models(), "m", token)) if undo else node.deploy(token)
        except TaskError:
            node.deploy(token)
    elif kind is Drain:
        node.write(Drain("n", draw.random() < 0.5))
    elif kind is not Service:
        node.write(Kernel("k", token, ()) if kind is Kernel else Rules(Policy(grace_s=draw.randrange(3))))
    elif service is None or service.revoked:
        node.write(replace(CAMERA, serial=token))
    else:
        rights = tuple(right for right in CAMERA.rights if draw.random() < 0.5)
        node.write(draw.choice((node.revoked("camera"), replace(service, rights=rights))))


@pytest.mark.parametrize("kind", [Model, Service, Kernel, Rules, Drain])
def test_merging_obeys_its_laws_and_undoes_no_revocation(kind):
    conflicts = 0
    for seed in range(40):
        draw, nodes = random.Random(seed), [Node(name) for name in "abc"]
        records, revoked = [], set()
        for node in nodes[: seed % 3]:  # as an earlier release left them
            change_at_random(node, draw, kind)
            Registry.__init__(node, [Record(draw.randint(1, 2), node.name, node.records()[0].value)])
        for _ in range(16):
            node = draw.choice(nodes)
            if draw.random() < 0.4:
                node.merge(draw.choice(nodes).records())
            else:
                change_at_random(node, draw, kind)
                assert not node.conflicts()
                revoked |= {one.serial for one in node.services() if one.revoked and node.records()[0].seen}
            records += node.records()
        for _ in range(20):
            x, y, z = draw.choices(records, k=3)
            assert merged(x, x) == x and merged(x, y) == merged(y, x)
            assert merged(merged(x, y), z) == merged(x, merged(y, z))
        whole = Registry(records)
        conflicts += len(whole.conflicts())
        assert msgspec.json.decode(msgspec.json.encode(whole.records()[0]), type=Record) == whole.records()[0]
        assert all(one.revoked or one.serial not in revoked for one in whole.services())
        for model in whole.values(Model):
            numbers = [version.number for version in model.versions]
            assert len(set(numbers)) == len(numbers) and max(numbers, default=0) <= model.last_number
            changes = [change.value for change in whole.records()[0].concurrent]
            assert {v.files for one in changes for v in one.versions} <= {v.files for v in model.versions}
        for record in whole.conflicts():
            assert "edgesched resolve" in conflict_warning(conflict_view(record))
    assert conflicts > 10


def test_changes_in_turn_are_no_conflict_even_to_a_node_that_missed_them():
    first = Record(3, "old", Rules(Policy()))
    history = [first]
    for number in range(50):
        node = Node(f"n{number % 7}", history[-1:])
        node.write(Rules(Policy(grace_s=number)))
        history += node.records()
    for earlier, later in itertools.combinations(history, 2):
        assert merged(earlier, later) == later


def test_a_node_that_lost_its_records_does_not_pass_for_its_earlier_self():
    mesh, wiped = Registry(), Registry()
    for number in range(3):
        mesh.merge([mesh.draft(Rules(Policy(grace_s=number)), "a", "first run")])
    mesh.merge([wiped.draft(Rules(Policy(grace_s=9)), "a", "second run")])
    assert mesh.policy().grace_s == 2 and mesh.conflicts()


def test_both_deploys_are_kept_under_numbers_of_their_own():
    a = Node("a")
    a.deploy("first")
    b = Node("b", a.records())
    a.deploy("of a"), b.deploy("of b")
    heal(a, b)
    assert a.versions() == [(2, "of b"), (3, "of a"), (1, "first")]
    assert "which served there as version 2" in conflict_warning(conflict_view(*a.conflicts()))
    a.resolve("a")
    heal(a, b)
    assert b.versions() == [(3, "of a"), (2, "of b"), (1, "first")] and not b.conflicts()
    b.deploy("next")
    assert b.versions()[0] == (4, "next")


def test_a_deploy_outlives_a_removal_until_the_removal_is_chosen():
    a = Node("a")
    a.deploy("first")
    b = Node("b", a.records())
    a.deploy("second"), b.write(versions.removed(b.models(), "m", "gone"))
    heal(a, b)
    assert a.versions() == [(2, "second"), (1, "first")]
    a.resolve("b")
    assert a.versions() == []


def test_the_files_of_both_kernels_are_kept_until_one_is_chosen(tmp_path):
    a, b = split()
    for node, factor in ((a, 2), (b, 3)):
        node.write(read_folder(scaling_kernel(tmp_path, "k", factor)).kernel)
    ours, theirs = (node.value(Kernel, "k").variants[0].digest for node in (a, b))

    def kept():
        cluster = ClusterState(Links("a"), kernels={"k": a.value(Kernel, "k")})
        return [file.digest for file in deployed_files(cluster)]

    heal(a, b)
    assert kept() == [theirs, ours]
    a.resolve("a")
    assert kept() == [ours]


def test_a_change_that_was_prepared_before_the_merge_is_refused():
    a, b = split()
    a.deploy("of a")
    before = a.value(Model, "m")
    a.check_unchanged(Model, "m", before)
    b.deploy("of b")
    heal(a, b)
    with pytest.raises(TaskError, match="meanwhile"):
        a.check_unchanged(Model, "m", before)


def test_a_drain_that_loses_to_an_undrain_is_told_of_and_may_be_chosen():
    a, b = split()
    a.write(Drain("n", True)), b.write(Drain("n", False))
    heal(a, b)
    warning = conflict_warning(conflict_view(*a.conflicts()))
    assert "the node n was changed on nodes that were apart, and is now undrained" in warning
    a.resolve("a")
    heal(a, b)
    assert b.value(Drain, "n").draining and not b.conflicts()


def test_the_same_change_on_both_sides_is_no_conflict():
    a, b = split(CAMERA)
    for node in (a, b):
        node.write(node.revoked("camera")), node.write(Rules(Policy(grace_s=1)))
    heal(a, b)
    assert not a.conflicts()


def test_a_removed_right_stays_removed_however_often_the_other_side_wrote():
    a, b = split(CAMERA)
    a.write(replace(CAMERA, rights=("source",)))
    for _ in range(3):
        b.write(replace(CAMERA, rights=(*CAMERA.rights, "monitor")))
    heal(a, b)
    assert b.authorise("camera", "s1").rights == ("source",) and b.conflicts()


@pytest.mark.parametrize("issued_anew", [False, True])
def test_a_revoked_credential_cannot_come_back(issued_anew):
    a, b = split(CAMERA)
    a.write(a.revoked("camera"))
    if issued_anew:
        a.write(replace(CAMERA, serial="s2"))
    for _ in range(5):
        b.write(replace(CAMERA, rights=()))
    heal(a, b)
    with pytest.raises(TaskError, match="revoked"):
        b.authorise("camera", "s1")
    with pytest.raises(TaskError, match="revoked for good"):
        b.resolve("b")
    assert b.service("camera").revoked != issued_anew


def test_of_two_services_with_one_name_either_may_be_chosen():
    a, b = split()
    a.write(CAMERA), b.write(replace(CAMERA, serial="s2"))
    heal(a, b)
    assert a.authorise("camera", "s2")
    a.resolve("a")
    assert a.authorise("camera", "s1") and not a.conflicts()
    with pytest.raises(TaskError, match="no conflict has the change"):
        chosen(a.conflicts(), "00000000")
