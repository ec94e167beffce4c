"""A state folder of each earlier release opens whole. `write.py` made them."""

import json
import zipfile

import msgspec
import numpy as np
import pytest

import edgesched
from edgesched._protocol.records import Learned
from edgesched._state_dir import stored_format
from edgesched_agent.storage.record_store import RecordStore
from edgesched_agent.storage.sqlite_files import examine
from edgesched_coordinator.costs.model import Costs
from edgesched_coordinator.costs.persistence import CostRecords
from edgesched_coordinator.tasks.programs import Programs
from tests.releases import write
from tests.releases.write import as_json, outcome, run, tasks
from tests.support.harness import Site, wait_for
from tests.support.rotation import done

RELEASES = sorted(write.HERE.glob("*.zip"))
# What depends on the moment, or is counted afresh by each coordinator. `reason` is a sentence.
PASSING = {"age_s", "ttl_s", "start_s", "end_s", "reason", "replicas", "problem"}
PASSING |= {"answered", "rate_per_s", "p50_ms", "p99_ms"}
pytestmark = pytest.mark.parametrize("archive", RELEASES, ids=lambda path: path.stem, scope="module")


def unpack(archive, folder):
    with zipfile.ZipFile(archive) as files:
        files.extractall(folder)
    (folder / "state").rename(folder / "a")
    return json.loads((folder / "shown.json").read_text())


def assert_kept(then, now, path="", passing=frozenset()):
    """Today's may have more keys."""
    if isinstance(then, dict):
        for key in then.keys() - passing:
            assert_kept(then[key], now[key], f"{path}/{key}", passing)
    elif isinstance(then, list):
        assert len(now) == len(then), path
        for index, pair in enumerate(zip(then, now, strict=True)):
            assert_kept(*pair, f"{path}/{index}", passing)
    else:
        assert now == (pytest.approx(then) if isinstance(then, float) else then), path


@pytest.fixture(scope="module")
def opened(archive, tmp_path_factory):
    """The agent, its client, what the release showed, and today's lists from before anything ran."""
    with Site(tmp_path_factory.mktemp("release")) as site:
        shown = unpack(archive, site.folder)
        agent = write.start(site)
        wait_for(lambda: "listens on" in agent.log or not agent.alive)
        with agent.connect() as mesh:
            lists = write.lists(agent)
            run(agent, "undrain", "a")
            yield agent, mesh, shown, lists
        assert "damaged" not in agent.log


@pytest.fixture
def site(tmp_path):
    with Site(tmp_path) as site:
        yield site


def test_the_lists_show_all_that_they_did(opened):
    _, _, shown, lists = opened
    then, now = dict(shown["lists"]), dict(lists)
    for side in (then, now):
        side["kernel list"] = [kernel for kernel in side["kernel list"] if not kernel["shipped"]]
        side["data list"] = sorted(side["data list"], key=lambda data: data["ref"])
        side["tasks"] = {task["id"]: task for task in side["tasks"]}
    assert_kept(then, now, passing=PASSING)


def test_results_and_logs_are_kept_and_waiting_tasks_give_the_same(opened):
    _, mesh, shown, _ = opened
    for name, task in tasks(shown["refs"]).items():
        assert outcome(mesh.task(name)) == shown["ended"][name], name
        assert outcome(mesh.task(f"waiting-{name}")) == shown["ended"][name], name
        again = mesh.submit(task | {"id": name})
        assert outcome(again) == shown["ended"][name] and again.repeated, name
    assert mesh.task("chained").result(60).outputs == [3]
    resumes = mesh.task("resumes")
    assert resumes.result(60).exit_code == 0
    # The release preempted it once. It has no minimum runtime, so the waiting tasks may preempt it again.
    preemptions = mesh.explain("resumes")["task"]["preemptions"]
    logs = [b"began\n" + b"resumed\n" * runs for runs in range(1, preemptions + 1)]
    assert resumes.logs().stdout in logs


def test_data_is_read_and_an_unsaved_output_is_made_again(opened):
    _, mesh, shown, _ = opened
    assert {ref: as_json(mesh.get(ref)) for ref in shown["data"]} == shown["data"]
    assert np.array_equal(mesh.get(shown["unsaved"]), 7 + np.arange(write.UNSAVED_ITEMS))


def test_credentials_hold_and_a_model_rolls_back(opened):
    agent, mesh, shown, _ = opened
    with edgesched.connect(credential=shown["credentials"]["camera"], peer=agent.address) as camera:
        assert camera.submit({"function": "size", "args": ["ab"]}).result(60).outputs == [2]
    with pytest.raises(edgesched.TaskError, match="revoked"):
        edgesched.connect(credential=shown["credentials"]["retired"], peer=agent.address)
    mesh.task("waiting-model").result(60)
    run(agent, "model", "rollback", "scale")
    assert mesh.model("scale").infer({"x": np.ones((1, 4), np.float32)})["y"].tolist() == [[2] * 4]


def test_the_release_would_refuse_the_folder_now_and_its_clients_would_not(opened):
    agent, mesh, _, _ = opened
    mesh.task("chained").result(60)
    ref = mesh.put(np.zeros(1, [("a", "f4")]))
    formats = {
        name: stored_format(agent.state_dir / f"{name}.json")
        for name in ("identity", "contact", "records", f"refs/{ref}")
    }
    assert formats == {"identity": 1, "contact": 1, "records": 2, f"refs/{ref}": 2}
    assert examine(agent.state_dir / "ledger.sqlite")[0] == 2


def test_its_token_can_be_rotated(archive, site):
    shown = unpack(archive, site.folder)
    agent = write.start(site)
    wait_for(lambda: "listens on" in agent.log or not agent.alive)
    old = agent.token
    with agent.connect() as mesh:
        assert old != done(agent, "token", "--rotate")["token"] == agent.token
        assert stored_format(agent.state_dir / "identity.json") == 2
        assert outcome(mesh.task("model")) == shown["ended"]["model"]
    renewed = done(agent, "service", "credential", "camera")["credential"]
    assert renewed != shown["credentials"]["camera"]
    edgesched.connect(credential=renewed, peer=agent.address, timeout=30).close()
    assert "revoked" in agent.cli("service", "credential", "retired").stderr


def test_every_field_of_the_records_and_the_learned_costs_are_read(archive, tmp_path):
    unpack(archive, tmp_path)
    registry = RecordStore(tmp_path / "a").registry
    stored = json.loads((tmp_path / "a/records.json").read_text())["records"]
    assert_kept(stored, json.loads(msgspec.json.encode(registry.records())))
    cost_records = CostRecords(costs := Costs(Programs({})))
    for record in registry.values(Learned):
        cost_records.read(record)
    assert "modelled GPU" in {device for _, device in costs.kernels["opencl:gain", "gain"]}
