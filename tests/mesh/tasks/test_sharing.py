"""Budgets, preemption, gangs and drains, on real agents with declared GPUs."""

import sys
import time

import pytest

from tests.support.harness import Site, wait_for
from tests.support.mesh import hold_task, release, started

GPU = {"device_type": "gpu"}
POLICY = """
[fairshare]
window = "4s"
grace = "5s"
[accounts.big]
budget = "75%"
[accounts.small]
budget = "25%"
"""
# Adds 100 to its count, and waits for a file. It saves the count when it is told to stop.
COUNTER = """
saved="$EDGESCHED_CHECKPOINT_DIR/count"
count=$(cat "$saved" 2>/dev/null || echo 0)
echo "attempt $EDGESCHED_ATTEMPT begins at $count"
count=$((count + 100))
trap 'echo $count > "$saved"; exit 0' TERM
touch "$0/$1.$EDGESCHED_ATTEMPT"
for step in $(seq 1200); do [ -e "$0/$1.go" ] && break; sleep 0.05; done
echo "ends at $count"
"""
MEMBER = """
import os, socket, time
place, rank = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])), int(os.environ["NODE_RANK"])
if rank == 0:
    print(socket.create_server(place).accept()[0].makefile().read(), "of", os.environ["NNODES"])
else:
    for _ in range(600):
        with socket.socket() as peer:
            if peer.connect_ex(place) == 0:
                peer.sendall(f"hello from rank {rank} with {os.environ['CUDA_VISIBLE_DEVICES']}".encode())
                break
        time.sleep(0.05)
"""


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("pair")) as site:
        site.add("a", "--device=gpu:2", "--function=sign=tests.support.user_code.functions:sign")
        site.add("b", "--device=gpu:2", "--function=sign=tests.support.user_code.functions:sign")
        site.ready()
        applied = site["a"].cli("policy", "apply", "-", input=POLICY)
        assert applied.returncode == 0, applied.stderr
        yield site


@pytest.fixture
def mesh(pair):
    """Under the policy, with nothing running."""
    with pair["a"].connect() as mesh:
        wait_for(lambda: not any(d["running"] for n in mesh.status()["nodes"] for d in n["devices"]), "idle")
        yield mesh


def counter(folder, name, **more):
    return {
        "id": name,
        "argv": ["bash", "-c", COUNTER, str(folder), name],
        "needs": GPU | {"count": 2},
    } | more


# The second case begins with the first one's usage in the window, and 80 tasks push that out.
@pytest.mark.parametrize(("kind", "settling"), [("command", 20), ("function", 80)])
def test_saturating_accounts_get_their_shares(mesh, kind, settling, tmp_path):
    """All tasks are alike, so the order in which they sign a file tells who had the devices."""
    book, tasks, total = tmp_path / "book", [], settling + 160
    for _ in range(total):
        for account, priority in (("small", 9), ("big", 0)):  # the small one comes first, and shouts louder
            body = {"function": "sign", "args": [{"data": str(book)}, {"data": account}]}
            if kind == "command":
                script = 'trap "" TERM; sleep 0.2; echo "$1" >> "$0"'  # one that is preempted must sign too
                body = {"argv": ["sh", "-c", script, str(book), account]}
            tasks.append(mesh.submit(body | {"account": account, "needs": GPU, "priority": priority}))
    wait_for(lambda: book.exists() and len(book.read_text().split()) >= total, f"{total} tasks", 90)
    for task in reversed(tasks):
        task.cancel()
    assert book.read_text().split()[settling:total].count("big") / 160 == pytest.approx(0.75, abs=0.05)


def test_a_preempted_command_resumes_from_its_checkpoint_on_another_node(pair, mesh, tmp_path):
    blocker = mesh.submit(hold_task(tmp_path, "blocker", needs=GPU | {"node": "b"}, account="big", retries=0))
    started(tmp_path, "blocker")
    idler = mesh.submit(counter(tmp_path, "idler", account="small", min_runtime_s=0))
    wait_for((tmp_path / "idler.1").exists, "the first attempt")
    assert mesh.explain("idler")["task"]["node"] == "a"

    owner = mesh.submit(counter(tmp_path, "owner", account="big"))
    wait_for((tmp_path / "owner.1").exists, "the preemption")
    assert "preempted" in mesh.explain("idler")["summary"]
    assert "The work in its way" in mesh.explain("idler")["task"]["reason"]
    assert "The work in its way" in pair["a"].cli("tasks", "--live", "--json").stdout
    release(tmp_path, "blocker")
    wait_for((tmp_path / "idler.2").exists, "the second attempt")
    release(tmp_path, "idler")
    release(tmp_path, "owner")

    assert (blocker.result(30).node, owner.result(30).node, idler.result(30).node) == ("b", "a", "b")
    printed = pair["b"].cli("logs", "idler").stdout.splitlines()
    assert printed == ["attempt 1 begins at 0", "attempt 2 begins at 100", "ends at 200"]
    assert "task=idler service=operator attempt=1 attempt was preempted" in pair["a"].log
    assert "task=idler service=operator attempt=2 attempt started" in pair["b"].log


def test_a_gangs_members_connect_through_the_master_address(pair, mesh):
    ran = pair["b"].cli("run", "--gpus=2", "--gang=2", "--", sys.executable, "-c", MEMBER)
    assert ran.returncode == 0, ran.stderr
    assert "hello from rank 1 with 0,1 of 2" in ran.stdout


def test_a_drain_honours_the_minimum_runtime_and_loses_no_task(pair, mesh, tmp_path):
    on_a = {"account": "big", "min_runtime_s": 3}
    pair["a"].cli("drain", "b")
    time.sleep(5)  # what the account used in other tests leaves the window, or this would run unallocated
    began = time.monotonic()
    long = mesh.submit(counter(tmp_path, "long", **on_a))
    wait_for((tmp_path / "long.1").exists, "the first attempt")
    assert " as allocated work" in mesh.explain("long")["summary"]
    naps = [mesh.submit({"function": "nap", "args": [{"data": 0.05}], "needs": GPU}) for _ in range(20)]
    pair["a"].cli("undrain", "b")

    assert pair["b"].cli("drain", "a", "--wait").returncode == 0
    assert time.monotonic() - began >= 3
    wait_for((tmp_path / "long.2").exists, "the second attempt")
    release(tmp_path, "long")
    assert long.result(30).node == "b"
    assert {nap.result(30).node for nap in naps} == {"b"}
    assert pair["b"].cli("logs", "long").stdout.endswith("attempt 2 begins at 100\nends at 200\n")
    pair["a"].cli("undrain", "a")
