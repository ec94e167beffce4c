import asyncio
import shutil

import pytest

from edgesched._protocol.attempts import AttemptRecord, Fate
from edgesched._protocol.commands import NO_HISTORY
from edgesched._protocol.wire import Claim, Vote
from edgesched._spec import limits
from edgesched_agent.storage import vote_file
from edgesched_agent.storage.vote_file import VOTES_FILE, VoteFile


def claim(number, *earlier, serial=1):
    over = tuple(AttemptRecord(one, "a", "boot", fate, serial) for one, fate in earlier)
    return Claim(AttemptRecord(number, "a", "<boot>", Fate.SENT, serial), over, NO_HISTORY, 1)


def cast(folder, *claims, file_id="", tasks=None, copy_to=None):
    """In one run of an agent. Returns the file's id, and each answer's attempt or problem."""

    async def run():
        file = VoteFile(folder)
        await file.open()
        answers = []
        for task, one in zip(tasks or "t" * len(claims), claims, strict=True):
            answers += await file.cast([Vote(0, file_id, "camera", task.encode(), one)])
        if copy_to:  # as a power cut leaves it
            shutil.copytree(folder, copy_to)
        await file.close()
        return file.id, [one.problem or (one.granted and one.granted.attempt.number) for one in answers]

    return asyncio.run(run())


def test_a_grant_outlasts_a_power_cut(tmp_path):
    (folder := tmp_path / "live").mkdir()
    file_id, granted = cast(folder, None, claim(1), claim(2), copy_to=tmp_path / "cut")
    assert granted == [None, 1, 1]
    assert cast(tmp_path / "cut", claim(2), None, file_id=file_id) == (file_id, [1, 1])


@pytest.mark.parametrize("fate", Fate)
def test_it_gives_way_only_once_its_attempt_was_preempted_or_never_started(tmp_path, fate):
    is_over = fate in (Fate.PREEMPTED, Fate.UNSTARTED)
    assert cast(tmp_path, claim(1), claim(2, (1, fate)))[1] == [1, 2 if is_over else 1]


def test_an_id_that_both_sides_took_has_one_grant_and_one_that_is_free_again_has_another(
    tmp_path, monkeypatch
):
    assert cast(tmp_path, claim(1), claim(2, serial=2))[1] == [1, 1]
    monkeypatch.setattr(limits, "RETENTION_S", 0.0)
    assert cast(tmp_path, claim(3), claim(4, serial=2), tasks="uu")[1] == [3, 4]


@pytest.mark.parametrize("damage", ["header", "grant", "log"])
def test_a_damaged_file_has_no_vote_on_earlier_tasks_and_votes_on_new_ones(tmp_path, damage):
    (live := tmp_path / "live").mkdir()
    old_id, _ = cast(live, claim(1), claim(2), tasks="tu", copy_to=tmp_path / "cut")
    path = tmp_path / f"cut/{VOTES_FILE}-wal" if damage == "log" else live / VOTES_FILE
    data = path.read_bytes()
    path.write_bytes(b"ruined" + data[6:] if damage == "header" else data.replace(b"<boot>", b"<bOot>", 1))
    new_id, answers = cast(path.parent, claim(3), file_id=old_id)
    assert new_id != old_id and answers == ["it has lost its earlier votes"]
    assert cast(path.parent, claim(4), file_id=new_id, tasks="v") == (new_id, [4])
    assert (path.parent / "votes-damaged-1.sqlite").exists()


def test_a_file_that_cannot_be_made_says_why(tmp_path):
    file_id, (problem,) = cast(tmp_path / "missing", claim(1))
    assert not file_id and "No such file" in problem


@pytest.mark.parametrize(("retention_s", "kept"), [(0.0, "def"), (3600.0, "abcdef")])
def test_only_grants_that_are_old_and_not_among_the_newest_expire(tmp_path, monkeypatch, retention_s, kept):
    monkeypatch.setattr(vote_file, "KEPT_GRANTS", 3)
    monkeypatch.setattr(limits, "RETENTION_S", retention_s)
    cast(tmp_path, *[claim(1)] * 6, tasks="abcdef")
    _, granted = cast(tmp_path, *[None] * 6, tasks="abcdef")
    assert granted == [1 if task in kept else None for task in "abcdef"]
