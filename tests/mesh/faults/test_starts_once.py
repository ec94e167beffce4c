"""A command with no retries starts at most once, whatever the network does. Any task counts its runs."""

import contextlib
import json
import signal
import time

import pytest

import edgesched
from tests.support.harness import Site, wait_for
from tests.support.system import network as networks

needs_root = pytest.mark.skipif(not networks.available(), reason="network namespaces need root")
FAULT_S = 5.0


def command(mesh, folder, name, then="sleep 0.7", **more):
    """It takes a whole node, and notes each start with the number of its attempt."""
    script = f'echo "$EDGESCHED_ATTEMPT" >> {folder}/{name}.starts; {then}'
    needs = {"cpus": mesh.status()["nodes"][0]["cpus"]} | more.pop("needs", {})
    task = mesh.submit({"id": name, "argv": ["sh", "-c", script], "needs": needs, **more})
    task.accepted(30)
    return task


def until_released(folder):
    return f"timeout 60 sh -c 'until [ -e {folder}/go ]; do sleep 0.05; done'"


def starts(folder, name):
    path = folder / f"{name}.starts"
    return path.read_text().split() if path.exists() else []


def ready(mesh):
    return "".join(node["name"] for node in mesh.status()["nodes"] if node["state"] == "ready")


def eighteen_commands(mesh, folder):
    tasks = [command(mesh, folder, f"t{n}", f"{until_released(folder)}; sleep 0.7") for n in range(18)]
    (folder / "go").touch()
    wait_for(lambda: starts(folder, "t3"))
    return tasks


def assert_each_ran_once(tasks, folder):
    attempts = {task.id: task.result(90).attempts for task in tasks}
    assert {name: (count, starts(folder, name)) for name, count in attempts.items()} == dict.fromkeys(
        attempts, (1, ["1"])
    )


@contextlib.contextmanager
def campus(folder, hosts):
    """The network, and a client on each host. The first coordinates."""
    with networks.Network() as network, Site(folder / "site") as site, contextlib.ExitStack() as stack:
        clients = {}
        for count, host in enumerate(hosts, 1):
            network.add(host)
            network.add_agent(site, host)
            with network.inside(host):
                clients[host] = stack.enter_context(site[host].connect())
            wait_for(lambda count=count: ready(clients[hosts[0]]) == hosts[:count])
        yield network, clients


def test_eighteen_commands_start_once_while_the_coordinator_is_frozen(tmp_path):
    with Site(tmp_path / "site") as site, site.start("a", "b", "c")["b"].connect() as mesh:
        frozen = site.coordinator().process
        tasks = eighteen_commands(mesh, tmp_path)
        frozen.send_signal(signal.SIGSTOP)
        time.sleep(FAULT_S)
        frozen.send_signal(signal.SIGCONT)
        assert_each_ran_once(tasks, tmp_path)


@needs_root
@pytest.mark.parametrize("cut_off", "ac", ids=["coordinator", "member"])
def test_eighteen_commands_start_once_across_a_split(tmp_path, cut_off):
    with campus(tmp_path, "abc") as (network, clients):
        tasks = eighteen_commands(clients["b"], tmp_path)
        network.unplug(cut_off)
        time.sleep(FAULT_S)
        network.mend(cut_off)
        assert_each_ran_once(tasks, tmp_path)


@needs_root
def test_a_client_on_the_side_without_the_record_waits_and_does_not_send_its_task_anew(tmp_path):
    with campus(tmp_path, "abcd") as (network, clients):
        mesh = clients["d"]
        command(mesh, tmp_path, "keeps-it-off-d", until_released(tmp_path), needs={"node": "d"})
        task = command(mesh, tmp_path, "t", until_released(tmp_path))
        wait_for(lambda: starts(tmp_path, "t"))
        network.unplug("d")
        wait_for(lambda: ready(mesh) == "d")
        (tmp_path / "go").touch()
        command(mesh, tmp_path, "later", "true").result(30)
        network.mend("d")
        assert_each_ran_once([task], tmp_path)


@needs_root
def test_tasks_with_retries_run_on_both_sides_and_their_results_count_both(tmp_path):
    with campus(tmp_path, "ab") as (network, clients):
        wait = until_released(tmp_path)
        command(clients["a"], tmp_path, "keeps-b-busy", wait, needs={"node": "b"})
        names = [command(clients["a"], tmp_path, name, wait, retries=2).id for name in ("begun", "queued")]
        wait_for(lambda: starts(tmp_path, "begun"))
        network.unplug("b")
        wait_for(lambda: all(ready(mesh) == host for host, mesh in clients.items()))
        (tmp_path / "go").touch()
        assert [mesh.task("queued").result(30).attempts for mesh in clients.values()] == [1, 1]
        assert [mesh.task("begun").result(30).attempts for mesh in clients.values()] == [1, 2]
        network.mend("b")
        wait_for(lambda: ready(clients["a"]) == ready(clients["b"]) == "ab")
        assert [starts(tmp_path, name) for name in names] == [["1", "2"], ["1", "1"]]
        wait_for(lambda: [clients["a"].task(name).result(30).attempts for name in names] == [2, 2])


def test_of_two_nodes_the_other_waits_says_why_and_is_released_by_forget(tmp_path):
    with Site(tmp_path / "site") as site, site.start("a", "b")["b"].connect() as mesh:
        assert site["b"].cli("drain", "a").returncode == 0
        first = command(mesh, tmp_path, "first", until_released(tmp_path))
        held = command(mesh, tmp_path, "held", "true")
        wait_for(lambda: starts(tmp_path, "first"))
        site["a"].kill()
        (tmp_path / "go").touch()
        assert_each_ran_once([first, command(mesh, tmp_path, "new", "true")], tmp_path)
        assert "`edgesched forget a`" in site["b"].cli("explain", "held").stdout
        assert not starts(tmp_path, "held")
        assert site["b"].cli("forget", "a").returncode == 0
        assert_each_ran_once([held], tmp_path)


def test_once_its_only_voter_is_forgotten_a_task_needs_every_other_node(tmp_path):
    with Site(tmp_path / "site") as site:
        with site.start("a")["a"].connect() as mesh:
            assert site["a"].cli("drain", "a").returncode == 0
            command(mesh, tmp_path, "first", until_released(tmp_path))
            command(mesh, tmp_path, "held", "true", after=["first"])
        site.add("b")
        wait_for(lambda: starts(tmp_path, "first"))
        with site["b"].connect() as mesh:
            site.add("c")
            wait_for(lambda: ready(mesh) == "bc")
            command(mesh, tmp_path, "after-the-join", "true").result(30)
            site["c"].kill()
            site["a"].kill()
            (tmp_path / "go").touch()
            wait_for(lambda: site["b"].cli("forget", "a").returncode == 0)
            wait_for(lambda: "`edgesched forget c`" in site["b"].cli("explain", "held").stdout)
            assert not starts(tmp_path, "held")
            site["c"].start()
            assert_each_ran_once([mesh.task("held")], tmp_path)


def test_with_no_requeue_a_preempted_command_fails(tmp_path):
    with Site(tmp_path / "site") as site, (agent := site.start("a")["a"]).connect() as mesh:
        for name, flags in {"fails": ["--no-requeue", "--retries=1"], "resumes": []}.items():
            script = f'echo "$EDGESCHED_ATTEMPT" >> {tmp_path}/{name}.starts; {until_released(tmp_path)}'
            options = ["--detach", f"--id={name}", "--min-runtime=0", "--cpus=0.1", *flags]
            assert agent.cli("run", *options, "--", "sh", "-c", script).returncode == 0
        wait_for(lambda: starts(tmp_path, "fails") and starts(tmp_path, "resumes"))
        assert json.loads(agent.cli("drain", "a", "--json").stdout)
        with pytest.raises(edgesched.TaskError) as caught:
            mesh.task("fails").result(60)
        wait_for(lambda: mesh.explain("resumes")["task"]["preemptions"])
        (tmp_path / "go").touch()
        assert agent.cli("undrain", "a").returncode == 0
        assert (caught.value.code, mesh.task("resumes").result(30).attempts) == ("preempted", 2)
        assert (starts(tmp_path, "fails"), starts(tmp_path, "resumes")) == (["1"], ["1", "2"])
