"""Agents starting, dying and coming back."""

import signal
import socket

import psutil
import pytest

import edgesched
from edgesched._security.token import new_token
from tests.support.harness import Agent, wait_for
from tests.support.mesh import MqttService, hold_task, refusal, release, scale_task, started


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM])
def test_the_others_carry_on_without_the_coordinator(site, tmp_path, number):
    site.start("a", "b", "c")
    login = site["a"].add_service("camera")
    with site["a"].connect() as mesh, MqttService(site.mqtt_port("c"), login) as service:
        ref = mesh.put(b"kept", node="c")
        pending = mesh.submit(hold_task(tmp_path, "pending"))
        started(tmp_path, "pending")
        site["a"].process.send_signal(number)
        service.await_event("disconnected")
        release(tmp_path, "pending")
        assert pending.result(60).node in "bc"
        assert mesh.get(ref) == b"kept"
        service.await_event("ready")
        assert service.run({"function": "echo", "args": [{"data": 1}]})["state"] == "succeeded"
        status = mesh.status()
        assert status["coordinator"] in "bc" and status["epoch"] > 1
        assert status["nodes"][0]["state"] == "down"

        if number == signal.SIGSTOP:
            site["a"].process.send_signal(signal.SIGCONT)
        else:
            assert site["a"].process.wait(30) == (0 if number == signal.SIGTERM else -number)
            site["a"].start()
        wait_for(lambda: [node["state"] for node in mesh.status()["nodes"]] == ["ready"] * 3, "a to return")
        assert mesh.status()["coordinator"] == status["coordinator"]


def test_a_task_on_a_lost_node_runs_again_unless_it_may_not(site, tmp_path):
    site.add("a")
    site.add("b", "--label=spot=yes")
    site.ready()
    with site["a"].connect() as mesh:
        again = mesh.submit(hold_task(tmp_path, "again", prefer={"spot": "yes"}))
        once = mesh.submit(hold_task(tmp_path, "once", needs={"node": "b", "cpus": 0}, retries=0))
        started(tmp_path, "again"), started(tmp_path, "once")
        site["b"].kill()
        release(tmp_path, "again")
        assert (again.result(60).node, again.result().attempts) == ("a", 2)
        assert "no result yet: waiting for b, which was running it" in mesh.explain(once.id)["summary"]

        waiting = mesh.submit({"function": "pid", "needs": {"node": "b"}})
        waiting.accepted(30)
        assert "down" in mesh.explain(waiting.id)["summary"]
        site["b"].start()
        assert waiting.result(60).node == "b"
        assert refusal(once.result, 30).code == "lost"
        assert "after it had started" in mesh.explain(once.id)["summary"]


def test_a_box_with_no_driver_joins_and_runs_functions(site, tmp_path):
    site.add("a", environment={"OCL_ICD_VENDORS": str(tmp_path / "none")})
    with site["a"].connect() as mesh:
        assert mesh.submit({"function": "echo", "args": [1]}).result(60).outputs == [1]
        assert "has no OpenCL driver" in refusal(mesh.submit(scale_task()).result, 30).message
        assert any("OpenCL" in warning for warning in mesh.status()["warnings"])


def test_a_node_that_will_not_coordinate_waits_for_one_that_will(site):
    site.add("a", "--no-coordinate")
    assert site["a"].address
    with pytest.raises(edgesched.Unreachable, match="has no coordinator"):
        edgesched.connect(state_dir=site["a"].state_dir, timeout=3)
    site.add("b")
    assert site.ready()["coordinator"] == "b"


def test_a_shared_host_name_gives_way_and_a_chosen_one_is_refused(site):
    site.add("one", named=False)
    (first,) = site.ready()["nodes"]
    site.add("two", named=False)
    twin = Agent(
        site.folder,
        "twin",
        ["--bind=127.0.0.1", "--port=0", "--mqtt-port=0", f"--name={first['name']}"],
        {"EDGESCHED_TOKEN": site["one"].token},
    )
    try:
        assert twin.process.wait(60) == 2 and "another --name" in twin.log
    finally:
        twin.kill()
    names = [node["name"] for node in site.ready()["nodes"]]
    assert len(names) == 2 and names[1].startswith(names[0] + "-")
    assert "this node is now" in site["two"].log and site["two"].end() == 0


def test_a_state_folder_serves_one_agent_of_one_mesh(site):
    site.start("a", "b")
    flags = ["agent", "--bind=127.0.0.1", "--port=0", "--mqtt-port=0"]
    assert "another agent is running" in site["b"].cli(*flags).stderr
    site["b"].end()
    refused = site["b"].cli(*flags, "--token", new_token("default").text())
    assert refused.returncode == 2 and "another token" in refused.stderr


def test_a_node_started_once_without_its_token_can_still_join(site):
    site.start("a")
    lone = Agent(site.folder, "b", ["--bind=127.0.0.1", "--port=0", "--mqtt-port=0", "--name=b"], {})
    try:
        lone.connect().close()
    finally:
        lone.end()
    site.start("b")


def test_a_port_in_use_is_named(site):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        agent = site.add("a", f"--mqtt-port={taken.getsockname()[1]}")
        assert agent.process.wait(30) == 1
    assert "in use" in agent.log and "--mqtt-port" in agent.log


def test_an_agent_loads_no_heavy_library(site):
    site.start("a")
    with site["a"].connect() as mesh:
        mesh.submit(scale_task()).result(60)
    mapped = " ".join(region.path for region in psutil.Process(site["a"].process.pid).memory_maps())
    assert "/uvloop/" in mapped
    for library in ("numpy", "pyopencl", "onnxruntime", "aiohttp", "cryptography"):
        assert f"/{library}/" not in mapped
