"""Commands on real agents that die."""

import psutil

from tests.support.harness import is_gone, wait_for
from tests.support.mesh import refusal, release, started

# Each rank leaves a process that has detached itself and ignores SIGTERM, and then waits to be let go.
SCRIPT = """
(setsid sh -c 'trap "" TERM; echo $$ >>$NODE_RANK.started; exec sleep 60' &)
for i in $(seq 3000); do [ -e all.go ] && exit 0; sleep 0.02; done; exit 1
"""


def start_gang(mesh, folder):
    folder.mkdir()
    needs = {"device_type": "gpu", "count": 1}
    task = mesh.submit({"argv": ["sh", "-c", SCRIPT], "cwd": str(folder), "gang_size": 2, "needs": needs})
    return task, [psutil.Process(int(started(folder, rank)[0])) for rank in "01"]


def test_a_gang_outlives_its_coordinator_and_nothing_outlives_a_killed_member(site, tmp_path):
    site.add("a")
    site.add("b", "--device=gpu:1")
    site.add("c", "--device=gpu:1")
    assert site.ready()["coordinator"] == "a"
    (tmp_path / "policy.toml").write_text('[fairshare]\ngrace = "0.1s"\n')
    assert site["a"].cli("policy", "apply", tmp_path / "policy.toml").returncode == 0
    with site["b"].connect() as mesh:
        task, strays = start_gang(mesh, tmp_path / "first")
        site["a"].kill()
        site.ready()
        release(tmp_path / "first", "all")
        assert task.result(30).exit_code == 0
        assert [len(started(tmp_path / "first", rank)) for rank in "01"] == [1, 1]
        assert all(map(is_gone, strays))

        task, strays = start_gang(mesh, tmp_path / "second")
        victim = next(
            a for a in (site["b"], site["c"]) if a.process.pid in [p.pid for p in strays[1].parents()]
        )
        victim.kill()
        assert is_gone(strays[1])
        assert refusal(task.result, 30).code == "lost"
        assert is_gone(strays[0])
    assert list(victim.state_dir.glob("commands/*"))
    victim.start()
    wait_for(lambda: not list(victim.state_dir.glob("commands/*")), "its folders to be removed")
