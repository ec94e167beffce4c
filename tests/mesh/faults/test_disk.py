"""Disks that wear out, fill up and lose bytes."""

import shutil
import time

import edgesched
from edgesched_agent.mqtt.adverts import ADVERT_S
from tests.support.harness import wait_for
from tests.support.mesh import MqttService, hold_task, refusal, release, started
from tests.support.system.disks import needs_mounts, small_disk


def echo(value, **more):
    return {"function": "echo", "args": [{"data": value}]} | more


def warned(mesh, *words):
    return any(all(word in warning for word in words) for warning in mesh.status()["warnings"])


def until_accepted(mesh, task):
    def attempt():
        try:
            return mesh.submit(task).result(60)
        except edgesched.TaskError as error:
            assert error.code == "overloaded"

    return wait_for(attempt, "the mesh to take durable work again")


def test_an_idle_mesh_writes_nothing(site):
    site.start("a", "b")

    def written():
        files = [path for path in site.folder.rglob("*") if path.is_file()]  # the logs too
        return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in files}

    with site["a"].connect() as mesh:
        mesh.submit(echo(1)).result(60)
        wait_for(lambda: mesh.status()["links"], "the link to be measured")
        time.sleep(ADVERT_S)  # records and contacts follow a join
        before = written()
        for _ in range(3):
            time.sleep(ADVERT_S)
            assert mesh.status()["epoch"] == 1
        assert written() == before


@needs_mounts
def test_a_lone_node_with_a_full_disk_refuses_restarts_and_recovers(site, tmp_path):
    with small_disk(site.folder / "a") as disk:
        site.start("a")
        login = site["a"].add_service("camera")
        with site["a"].connect() as mesh:
            mesh.submit(echo("before", id="before")).result(60)
            mesh.submit(hold_task(tmp_path, "held", id="held")).accepted(30)
            started(tmp_path, "held")
            disk.fill()
            error = refusal(mesh.submit(echo("x" * 20_000, id="refused")).result, 30)
            assert (
                error.code == "overloaded" and "a cannot write its ledger: the disk is full" in error.message
            )
            assert warned(mesh, "a:", "the disk is full")
            assert mesh.submit(echo("quick", durable=False)).result(60).outputs == ["quick"]

        site["a"].kill()
        disk.fill()
        site["a"].start()
        with site["a"].connect() as mesh, MqttService(site.mqtt_port("a"), login) as service:
            assert mesh.task("before").result(60).outputs == ["before"]
            error = service.run(echo("x" * 20_000))["error"]
            assert error["code"] == "overloaded" and "the disk is full" in error["message"]
            assert mesh.status()["broker"] == "mosquitto"
            release(tmp_path, "held")
            disk.free()
            assert mesh.task("held").result(60).outputs == ["held"]
            assert until_accepted(mesh, echo("after", id="refused")).outputs == ["after"]
            wait_for(lambda: not (warned(mesh, "full") or warned(mesh, "space")), "the warnings to go")
        site["a"].end()


@needs_mounts
def test_a_spare_node_stands_in_for_one_with_a_full_disk(site):
    with small_disk(site.folder / "a") as disk:
        site.start("a", "b")
        with site["b"].connect() as mesh:
            mesh.submit(echo("before", id="before")).result(60)
            disk.fill()
            error = refusal(mesh.submit(echo("x" * 20_000)).result, 30)  # two nodes promise two copies
            assert error.code == "overloaded" and "the disk is full" in error.message
            site.start("c")
            assert until_accepted(mesh, echo("during", id="during")).outputs == ["during"]
            assert warned(mesh, "a:", "the disk is full")
            site["a"].kill(), site["b"].kill()
        with site["c"].connect() as mesh:
            assert [mesh.task(name).result(60).outputs for name in ("before", "during")] == [
                ["before"],
                ["during"],
            ]


@needs_mounts
def test_a_ledger_ruined_on_a_full_disk_is_made_anew_once_there_is_room(site):
    with small_disk(site.folder / "a") as disk:
        site.start("a")
        site["a"].end()
        (disk.folder / "ledger.sqlite").write_bytes(b"ruined" * 1000)
        disk.fill()
        site["a"].start()
        with site["a"].connect() as mesh:
            error = refusal(mesh.submit(echo(1)).result, 30)
            assert error.code == "overloaded" and "the disk is full" in error.message
            disk.free()
            assert until_accepted(mesh, echo(2)).outputs == [2]
            wait_for(lambda: not warned(mesh, "full"), "the warning to go")
            assert warned(mesh, "ledger-damaged-1.sqlite")
        site["a"].end()


def test_damaged_files_are_set_aside_and_the_other_node_fills_the_gap(site):
    site.start("a", "b")
    credential = site["a"].add_service("camera")["credential"]
    names = [f"task-{number}" for number in range(10)]
    with edgesched.connect(credential=credential, peer=site["a"].address, timeout=30) as mesh:
        for name in names:
            mesh.submit(echo(name, id=name)).result(60)

    # Each round ruins the node that was the last one's only sound copy.
    for name, other, file, aside in (
        ("a", "b", "ledger.sqlite-wal", "ledger-damaged-1.sqlite-wal"),
        ("b", "a", "ledger.sqlite", "ledger-damaged-1.sqlite"),
    ):
        site["a"].kill(), site["b"].kill()
        folder = site[name].state_dir
        if file == "ledger.sqlite":
            (folder / "ledger.sqlite-wal").unlink()
        ruined = (folder / file).read_bytes().replace(b"task-3", b"tusk-3").replace(b"SQLite", b"ruined")
        (folder / file).write_bytes(ruined)
        (folder / "records.json").write_bytes(bytes(700))
        site[name].start(), site[other].start()
        with site[other].connect() as mesh:
            wait_for(
                lambda name=name, mesh=mesh: warned(mesh, f"{name}: the ledger was damaged"), "a warning"
            )
            assert warned(mesh, f"{name}: ", "records-damaged-1.json")
            wait_for(lambda mesh=mesh: len(mesh.status()["ledger"]) == 2, "both nodes")
            # Its contact file may still have the port from before the restart.
            address = next(node["address"] for node in mesh.status()["nodes"] if node["name"] == other)
        with edgesched.connect(credential=credential, peer=address, timeout=30) as mesh:
            assert [mesh.task(task).result(60).outputs[0] for task in names] == names
        assert (folder / aside).read_bytes() == ruined
        assert (folder / "records-damaged-1.json").read_bytes() == bytes(700)
        records = folder / "records.json"
        wait_for(lambda path=records: path.exists() and '"camera"' in path.read_text(), "the records' return")


def test_a_cloned_state_folder_becomes_a_node_of_its_own(site):
    site.add("a")
    site.add("original", named=False)
    (name,) = {node["name"] for node in site.ready()["nodes"]} - {"a"}
    with site["a"].connect() as mesh:
        mesh.submit(echo("early", id="early")).result(60)
        ref = mesh.put(b"kept", node=name)
        site["original"].end()
        shutil.copytree(site["original"].state_dir, site.folder / "clone")
        site["original"].start()
        site.add("clone", named=False)
        (renamed,) = {node["name"] for node in site.ready()["nodes"]} - {"a", name}
        assert renamed.startswith(f"{name[:58]}-")
        for node in (name, renamed):
            assert mesh.submit(echo(1, needs={"node": node})).result(60).node == node
        assert (mesh.get(ref), mesh.task("early").result(60).outputs) == (b"kept", ["early"])
        assert mesh.status()["epoch"] == 1
    assert any(
        renamed in (site[box].state_dir / "identity.json").read_text() for box in ("original", "clone")
    )
