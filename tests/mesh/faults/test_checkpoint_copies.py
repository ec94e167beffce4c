"""The copies that are made of a checkpoint while its command runs."""

import json
import sys

import pytest

from tests.support.checkpoints import SIZE, copies, destroy, held, logs, pieces, running_on, train
from tests.support.harness import wait_for


def test_only_changes_are_copied_and_both_copies_may_go_in_turn(site, tmp_path):
    site.start("a", "b", "c")
    with site["c"].connect() as mesh:
        train(mesh, tmp_path, retries=1)
    (first,) = running_on(site)
    wait_for(lambda: len(copies(site)) == 2, "a second copy")
    (second,) = (agent for agent in copies(site) if agent is not first)
    (third,) = (agent for agent in site.agents.values() if agent not in (first, second))
    before = pieces(second)
    (tmp_path / "go.1").touch()
    wait_for(lambda: held(first) == held(second) == [(0, 2)], "the next checkpoint to replace it")
    wait_for(lambda: len(pieces(second)) == len(before), "the old pieces to go")
    assert len(pieces(second).items() - before.items()) == 2  # one of the weights' eight, and the step

    destroy(second)
    wait_for(lambda: held(third) == [(0, 2)], "the lost copy to be replaced")
    destroy(first)
    assert logs(third, "t", "--follow") == f"saved 1\nsaved 2\nresumed 0.2 {SIZE}\n"
    wait_for(lambda: not (held(third) or pieces(third)), "its checkpoint to go, as it has succeeded")


def test_after_a_power_cut_the_folder_is_not_trusted(site, tmp_path):
    site.start("a")
    with site["a"].connect() as mesh:
        train(mesh, tmp_path, retries=1)
    wait_for(lambda: held(site["a"]), "a checkpoint")
    site["a"].kill()
    (step,) = site["a"].state_dir.glob("commands/*/checkpoint/step")
    step.write_bytes(bytes(3))
    (attempt,) = site["a"].state_dir.glob("attempts/*.json")
    attempt.write_text(json.dumps(json.loads(attempt.read_text()) | {"boot": "an earlier one"}))
    site["a"].start()
    site.ready()
    assert logs(site["a"], "t", "--follow").endswith(f"resumed 0.1 {SIZE}\n")


def test_a_gang_that_loses_rank_0_keeps_every_rank_s_checkpoint(site, tmp_path):
    site.start("a", "b", "c")
    with site["c"].connect() as mesh:
        train(mesh, tmp_path, retries=1, gang_size=2)
    wait_for(lambda: len(copies(site, 0)) == len(copies(site, 1)) == 2, "second copies")
    (tmp_path / "go.1").touch()
    wait_for(lambda: (tmp_path / "1.2").exists(), "a step that is not copied yet")
    (leader,) = (
        one
        for one in running_on(site)
        for step in one.state_dir.glob("commands/*/checkpoint/step")
        if step.read_text()[:2] != "1."
    )
    destroy(leader)
    other = site.coordinator()
    assert logs(other, "t", "--follow", "--rank", "0").endswith(f"resumed 0.1 {SIZE}\n")
    assert logs(other, "t", "--rank", "1").endswith(f"resumed 1.2 {SIZE}\n")


# Its first run leaves a step and crashes, and its second goes on from there. Each prints what it finds.
CRASHES = """
import os, pathlib, time
step = pathlib.Path(os.environ["EDGESCHED_CHECKPOINT_DIR"], "step")
attempt = os.environ["EDGESCHED_ATTEMPT"]
pathlib.Path(f"found.{attempt}").write_text(step.read_text() if step.exists() else "nothing")
if attempt == "1":
    step.write_text("early")
    for _ in range(3000):
        if os.path.exists("go"):
            break
        time.sleep(0.02)
    step.write_text("late")
    os.abort()
time.sleep(60 * (attempt == "2"))
"""


@pytest.mark.parametrize("last_whole", ["nothing", "early"])
def test_a_checkpoint_that_goes_before_it_is_copied_gives_way_to_the_last_whole_one(
    site, tmp_path, last_whole
):
    site.start("a", "b", "c")
    with site["a"].connect() as mesh:
        for name in "ac":
            assert site["a"].cli("drain", name).returncode == 0
        task = mesh.submit({"argv": [sys.executable, "-c", CRASHES], "cwd": str(tmp_path), "retries": 2})
        wait_for((tmp_path / "found.1").exists, "its start")
        if last_whole == "early":
            wait_for(lambda: len(copies(site)) == 2, "a second copy")
        folders = [site[name].state_dir / "pieces" for name in "ac"]
        for folder in folders:  # so that no more copies arrive
            folder.mkdir(exist_ok=True)
            folder.rename(folder.with_name("aside"))
            folder.touch()
        (tmp_path / "go").touch()
        wait_for((tmp_path / "found.2").exists, "its second run")
        destroy(site["b"])
        for folder in folders:
            folder.unlink()
            folder.with_name("aside").rename(folder)
        assert site["a"].cli("undrain", "a").returncode == 0
        wait_for(lambda: site["a"].cli("forget", "b").returncode == 0, "b to be forgotten")
        task.result(30)
        how = b"starts over" if last_whole == "nothing" else b"resumes from an earlier one"
        assert b"before it was copied, so the command " + how in task.logs().stderr
    assert (tmp_path / "found.3").read_text() == last_whole
