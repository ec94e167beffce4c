"""The contract of the election and the ledger, which the built-in back end and etcd both keep."""

import signal

import numpy as np
import pytest

from tests.mesh.cluster.test_stopping import RESUMES
from tests.mesh.tasks.test_usage import run, seconds, usage
from tests.support import drills
from tests.support.harness import Site, wait_for
from tests.support.mesh import MqttService, hold_task, refusal, release, started
from tests.support.system.etcd import Etcd


@pytest.fixture(scope="module", params=["built in", "etcd"])
def flags(request, tmp_path_factory):
    if request.param == "etcd":
        with Etcd(tmp_path_factory.mktemp("etcd")) as etcd:
            yield [etcd.flag]
    else:
        yield []


@pytest.fixture(scope="module")
def site(flags, tmp_path_factory):
    """Each test leaves all three running."""
    with Site(tmp_path_factory.mktemp("site")) as site:
        for name in "abc":
            site.add(name, f"--label=box={name}", "--device=gpu:1", *flags)
        site.ready()
        yield site


def test_one_coordinator_accepts_with_two_copies_and_refuses_an_id_that_is_taken(site, flags):
    with MqttService(site.mqtt_port("b"), site["c"].add_service("camera")) as service:
        for durable, copies in ((True, 2), (False, 0)):
            service.send("submit", {"id": f"with-{copies}", "function": "pid", "durable": durable})
            assert service.receive()[1]["copies"] == copies
            assert service.final()[1]["state"] == "succeeded"
        assert service.run({"id": "with-2", "function": "size"})["error"]["code"] == "conflict"
    with site["a"].connect() as one, site["c"].connect() as other:
        assert one.status()["coordinator"] == other.status()["coordinator"]
        assert one.status()["ledger"] == (["(etcd)"] if flags else ["a", "b", "c"])


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM], ids=lambda one: one.name)
def test_losing_the_coordinator_loses_nothing_and_runs_nothing_twice(site, tmp_path, number):
    victim = site.coordinator()
    other = next(agent for agent in site.agents.values() if agent is not victim)
    with other.connect() as mesh:
        epoch = mesh.status()["epoch"]
        earlier = mesh.submit({"function": "pid"}).result(30)
        long = mesh.submit(hold_task(tmp_path, "long", needs={"node": other.name}, retries=0))
        arrays = [np.full(900_000, fill, np.uint8) for fill in range(3)]  # inline, and over etcd's limit
        waiting = [mesh.submit({"function": "echo", "args": arrays, "after": [long.id]})]
        waiting += [mesh.submit({"function": "echo", "args": [n], "after": [long.id]}) for n in range(150)]
        assert all(task.accepted(30) for task in [long, *waiting]) and started(tmp_path, "long")
    victim.process.send_signal(number)  # that client is closed, so it cannot send them again
    with other.connect() as mesh:
        wait_for(lambda: mesh.status()["coordinator"] != victim.name, "a successor")
        assert mesh.status()["epoch"] > epoch
        assert mesh.task(earlier.id).result(30).outputs == earlier.outputs
        release(tmp_path, "long")
        assert mesh.task(long.id).result(30).attempts == len(started(tmp_path, "long")) == 1
        big, *small = (mesh.task(task.id).result(60).outputs for task in waiting)
        np.testing.assert_array_equal(big, arrays)
        assert small == [[n] for n in range(150)]
        assert refusal(mesh.task("never").result, 30).code == "not_found"
    if number == signal.SIGSTOP:
        victim.process.send_signal(signal.SIGCONT)
    else:
        assert victim.process.wait(30) == (0 if number == signal.SIGTERM else -number)
        victim.kill()
        victim.start()
    assert site.coordinator() is not victim


def test_a_stopping_coordinator_hands_over_its_command_the_policy_and_the_usage(site, tmp_path):
    victim = site.coordinator()
    other = next(agent for agent in site.agents.values() if agent is not victim)
    run(other, "policy", "apply", "-", input='[accounts.vision]\nbudget = "50%"\n')
    with other.connect() as mesh:
        argv = ["sh", "-c", RESUMES, str(began := tmp_path / "began")]
        where = {"needs": {"device_type": "gpu"}, "prefer": {"box": victim.name}}
        task = mesh.submit({"argv": argv, "account": "vision", "retries": 0} | where)
        wait_for(began.exists)
        used_s = seconds(usage(other)["vision"])
        assert victim.end() == 0 and "not all was handed over" not in victim.log
        result = task.result(30)
        assert result.exit_code == 0 and result.node != victim.name
    assert seconds(usage(other)["vision"]) > used_s > 0
    assert "[accounts.vision]" in run(other, "policy", "show").stdout
    victim.start()
    assert site.coordinator() is not victim


def test_tasks_results_data_and_services_outlive_a_power_cut(site, tmp_path):
    drills.blackout(site, tmp_path, tasks=10)
