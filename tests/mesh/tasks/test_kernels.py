"""Added kernels, through real agents. `b` and `c` have modelled boards."""

import json
import re
import signal

import numpy as np
import pytest

import edgesched
from tests.support.devices.accelerators import Accelerators, Board, Cpu
from tests.support.devices.kernels import scaling, scaling_kernel
from tests.support.harness import Site, wait_for
from tests.support.system.disks import needs_mounts, small_disk

X = np.arange(100, dtype=np.float32)
ON_BOARD = {"device_type": "fpga"}


@pytest.fixture(scope="module")
def boards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("boards")
    with Site(folder) as site:
        site.boxes = {
            "b": Accelerators(folder / "box-b", Cpu(), Board("alpha", reprogram_s=0.3)),
            "c": Accelerators(folder / "box-c", Cpu(), Board("beta")),
        }
        site.add("a")
        for name, box in site.boxes.items():
            site.add(name, environment=box.environment)
        site.ready()
        yield site


def add(agent, folder):
    done = agent.cli("kernel", "add", folder, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def listed(agent, name):
    kernels = json.loads(agent.cli("kernel", "list", "--json").stdout)
    return next((kernel for kernel in kernels if kernel["name"] == name), None)


def test_a_binary_is_held_twice_and_fetched_only_where_it_runs(boards, tmp_path):
    added = add(boards["a"], scaling_kernel(tmp_path, "twice", 2, source=False, boards=["alpha"]))
    assert added["devices"] == ["b/fpga0"]
    with boards["c"].connect() as mesh:
        result = mesh.submit(scaling("twice", X)).result(60)
        assert result.device == "b/fpga0" and np.array_equal(result.outputs[0], 2 * X)

        def board():
            return next(d for node in mesh.status()["nodes"] for d in node["devices"] if d["id"] == "b/fpga0")

        wait_for(lambda: board()["image_kernels"] == ["twice"], "the advert to name the image")
        assert board()["board"] == "alpha" and board()["image"] == added["variants"][0]["sha256"]
    (variant,) = listed(boards["a"], "twice")["variants"]
    assert variant["nodes"] == ["a", "b"] and variant["cached_on"] == []
    assert "twice" in boards["a"].cli("status").stdout
    assert boards["a"].cli("data", "list").stdout == ""


def test_each_device_gets_its_own_variant(boards, tmp_path):
    add(boards["b"], scaling_kernel(tmp_path, "thrice", 3, boards=["alpha", "beta"]))
    with boards["a"].connect() as mesh:
        for device in ("a/cpu0", "b/fpga0", "c/fpga0"):
            result = mesh.submit(scaling("thrice", X, needs={"device_id": device})).result(60)
            assert result.device == device and np.array_equal(result.outputs[0], 3 * X)


def test_a_call_beyond_a_boards_variant_runs_where_it_can(boards, tmp_path):
    add(boards["a"], scaling_kernel(tmp_path, "bounded", 10, boards=["beta"], most=99))
    with boards["a"].connect() as mesh:
        assert mesh.submit(scaling("bounded", X[:99], needs=ON_BOARD)).result(60).device == "c/fpga0"
        # The board is now warm and the CPUs are cold, so it has the best score.
        mesh.submit(scaling("bounded", X, id="too-long"))
        second = mesh.submit(
            {"kernel": "bounded", "args": [{"ref": "too-long/0"}, edgesched.out(100, "float32")]}
        )
        assert np.array_equal(second.result(60).outputs[0], 100 * X)
        with pytest.raises(edgesched.TaskError, match=r"unplaceable.*from 0 to 99, but it is 100"):
            mesh.submit(scaling("bounded", X, needs=ON_BOARD)).result(60)
    assert "needs n to be from 0 to 99" in boards["a"].cli("explain", "too-long").stdout


def test_alternating_tasks_are_grouped_by_image(boards, tmp_path):
    for name, factor in (("even", 4), ("odd", 5)):
        add(boards["a"], scaling_kernel(tmp_path, name, factor, source=False, boards=["alpha"]))
    box = boards.boxes["b"]
    before = box.count(1, "reprogramming")
    with boards["a"].connect() as mesh:
        tasks = [mesh.submit(scaling(("even", "odd")[i % 2], X + i, needs=ON_BOARD)) for i in range(60)]
        for i, task in enumerate(tasks):
            assert np.array_equal(task.result(100).outputs[0], (4 + i % 2) * (X + i))
    assert 2 <= box.count(1, "reprogramming") - before <= 10
    assert box.count(1, "refusal") == 0


def test_a_kernel_is_replaced_and_removed(boards, tmp_path):
    with boards["a"].connect() as mesh:
        for factor in (6, 7):
            add(boards["c"], scaling_kernel(tmp_path, "changing", factor))
            result = mesh.submit(scaling("changing", X, needs={"device_id": "a/cpu0"})).result(60)
            assert np.array_equal(result.outputs[0], factor * X)
        assert boards["b"].cli("kernel", "remove", "changing").returncode == 0
        with pytest.raises(edgesched.TaskError, match="not_found"):
            mesh.submit(scaling("changing", X)).result(60)
    assert listed(boards["a"], "changing") is None
    assert "ships with" in boards["a"].cli("kernel", "remove", "matmul").stderr


def test_an_exported_kernel_can_be_added_and_stands_in_for_the_shipped_one(boards, tmp_path):
    agent, folder = boards["a"], tmp_path / "mine"
    assert agent.cli("kernel", "export", "vector_add", folder).returncode == 0
    assert agent.cli("kernel", "export", "vector_add", folder).returncode == 2
    assert not add(agent, folder)["shipped"]
    with agent.connect() as mesh:
        (total,) = (
            mesh.kernel("vector_add")(None, None, X, X, edgesched.out(100, "float32")).result(60).outputs
        )
    assert np.array_equal(total, 2 * X)
    agent.cli("kernel", "remove", "vector_add")
    assert listed(agent, "vector_add")["shipped"]


def test_a_changed_binary_is_refused_and_a_service_may_not_add(boards, tmp_path):
    folder = scaling_kernel(tmp_path, "guarded", 8, source=False, boards=["alpha"])
    credential = boards["a"].add_service("visitor")["credential"]
    refused = boards["a"].cli("kernel", "add", folder, env={"EDGESCHED_CREDENTIAL": credential})
    assert refused.returncode == 1 and "only the operator" in refused.stderr
    (folder / "alpha.bin").write_bytes((folder / "alpha.bin").read_bytes()[:-9])
    refused = boards["a"].cli("kernel", "add", folder)
    assert refused.returncode == 2 and "sha256" in refused.stderr
    assert listed(boards["a"], "guarded") is None


def test_a_kernel_outlives_each_of_its_holders_in_turn(site, tmp_path):
    site.start("a", "b", "c")
    first, second = add(site["a"], scaling_kernel(tmp_path, "lasting", 9))["variants"][0]["nodes"]
    (last,) = set("abc") - {first, second}
    site[first].kill()
    site.ready()
    wait_for(lambda: last in listed(site[last], "lasting")["variants"][0]["nodes"], "a new copy", 90)
    site[second].kill()
    site[last].kill()
    site[last].start()
    with site[last].connect() as mesh:
        assert np.array_equal(mesh.submit(scaling("lasting", X)).result(60).outputs[0], 9 * X)


def test_a_kernel_whose_holders_are_all_down_is_shown_as_lost(site, tmp_path):
    site.start("a", "b")
    add(site["a"], scaling_kernel(tmp_path, "lost", 2))
    site.add("c")
    assert not any("kernel" in warning for warning in site.ready()["warnings"])
    for name in "ab":
        site[name].process.send_signal(signal.SIGSTOP)  # so that neither replaces the other's copy
    site["a"].kill(), site["b"].kill()
    assert any("a file of the kernel lost" in warning for warning in site.ready()["warnings"])
    assert listed(site["c"], "lost")["devices"] == []


@needs_mounts
def test_a_kernel_that_cannot_be_held_twice_is_refused_and_the_full_node_named(site, tmp_path):
    with small_disk(site.folder / "b"):  # smaller than what a store leaves spare
        site.start("a", "b")
        refused = site["a"].cli("kernel", "add", scaling_kernel(tmp_path, "roomy", 2))
        assert refused.returncode == 1 and re.search(r"\(b: .* disk has room for 0 B", refused.stderr)
        assert listed(site["a"], "roomy") is None


def test_a_node_that_joins_later_fetches_a_kernel_when_it_first_needs_it(site, tmp_path):
    site.start("a", "b")
    add(site["a"], scaling_kernel(tmp_path, "early", 2))
    site.start("c")
    assert listed(site["c"], "early")["variants"][0]["cached_on"] == []
    with site["c"].connect() as mesh:
        assert np.array_equal(
            mesh.submit(scaling("early", X, needs={"node": "c"})).result(60).outputs[0], 2 * X
        )
    assert listed(site["c"], "early")["variants"][0]["cached_on"] == ["c"]
