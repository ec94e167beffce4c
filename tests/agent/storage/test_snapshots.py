import os
import random
import threading

import pytest
from msgspec.structs import replace

from edgesched._errors import TaskError
from edgesched_agent.storage.blob_store import BlobStore
from edgesched_agent.storage.snapshots import folder, manifest
from edgesched_agent.storage.snapshots.manifest import MANIFEST_FILE, PIECE_BYTES, Entry
from edgesched_agent.storage.snapshots.store import Snapshots


@pytest.fixture
def places(tmp_path):
    """The folder, a draft, and where to restore."""
    paths = [tmp_path / name for name in ("before", "draft", "after")]
    for path in paths:
        path.mkdir()
    return paths


def capture(source, draft, base=(), uid=None, closed_only=False):
    made = folder.capture(source, draft, list(base), uid, closed_only=closed_only)
    return made, manifest.read(draft / MANIFEST_FILE)


def take_pieces(draft):
    pieces = [path for path in draft.iterdir() if path.name != MANIFEST_FILE]
    data = [path.read_bytes() for path in pieces]
    for path in pieces:
        path.unlink()
    return data


def test_a_folder_comes_back_with_its_names_modes_and_times(places, tmp_path):
    before, draft, after = places
    (before / "deep/empty").mkdir(parents=True)
    name = "deep/" + "é" * 100 + os.fsdecode(b"\xff\n")
    (before / name).write_bytes(b"weights" * 400_000)
    (before / name).chmod(0o4750)
    os.utime(before / name, (5, 1000.5))
    (before / "relative").symlink_to(name)
    (before / "absolute").symlink_to(before / "deep")
    (before / "out").symlink_to(tmp_path)
    made, entries = capture(before, draft)
    assert (made.left_out, made.first_left_out) == (1, "out")
    folder.restore(entries, draft, after, None)
    assert (after / "relative").read_bytes() == b"weights" * 400_000
    assert ((after / name).stat().st_mode & 0o7777, (after / name).stat().st_mtime) == (0o750, 1000.5)
    assert (after / "absolute/empty").resolve(strict=True) == after.resolve() / "deep/empty"


def test_an_emptied_folder_comes_back_empty(places):
    before, draft, after = places
    folder.restore(capture(before, draft)[1], draft, after, None)
    assert folder.look(after).stamp == 0


def test_only_changed_pieces_are_written_and_only_changed_files_are_read(places, monkeypatch):
    before, draft, _ = places
    monkeypatch.setattr(folder, "_SETTLED_NS", -1)
    for seed, name in enumerate(("frozen", "tuned")):
        (before / name).write_bytes(random.Random(seed).randbytes(4 * PIECE_BYTES))
    _, base = capture(before, draft)
    assert len(take_pieces(draft)) == 8
    with (before / "tuned").open("r+b") as file:
        file.seek(2 * PIECE_BYTES + 5)
        file.write(b"new")
    os.utime(before / "tuned", (1, 1))
    read, real = [], folder._store_pieces
    monkeypatch.setattr(
        folder, "_store_pieces", lambda found, *more: read.append(found.path) or real(found, *more)
    )
    capture(before, draft, base)
    assert (read, [data[5:8] for data in take_pieces(draft)]) == ([b"tuned"], [b"new"])


@pytest.mark.parametrize("changes", [1, 100])
def test_a_pass_during_which_the_folder_changed_is_discarded(places, monkeypatch, changes):
    before, draft, after = places
    real, steps = folder._store_pieces, iter(range(2, 2 + changes))

    def write(step):
        for name in "ab":
            (before / name).write_text("x" * step)

    def read_and_change(*args):
        yield from real(*args)
        if step := next(steps, None):
            write(step)

    write(1)
    monkeypatch.setattr(folder, "_store_pieces", read_and_change)
    if changes > 1:
        with pytest.raises(folder.Changed):
            capture(before, draft)
        assert not (draft / MANIFEST_FILE).exists()
    else:
        folder.restore(capture(before, draft)[1], draft, after, None)
        assert [(after / name).read_text() for name in "ab"] == ["xx", "xx"]


def test_a_file_that_is_open_for_writing_is_noticed(places):
    before, draft, _ = places
    with (before / "half").open("w"):
        assert folder.look(before).is_being_written
        with pytest.raises(folder.Changed):
            capture(before, draft, closed_only=True)
    with (before / "half").open():
        assert not folder.look(before).is_being_written


@pytest.mark.parametrize("swapped", ["inner", "inner/file"])
def test_a_link_that_is_swapped_in_is_never_followed(places, tmp_path, monkeypatch, swapped):
    before, draft, _ = places
    for top, text in ((before, "plain"), (tmp_path, "token")):
        (top / "inner").mkdir()
        (top / "inner/file").write_text(text)
    real, once = folder._entry, threading.Lock()

    def swap_first(top, found, *more):
        if found.path == swapped.encode() and once.acquire(blocking=False):
            (before / swapped).rename(tmp_path / "aside")
            (before / swapped).symlink_to(tmp_path / swapped)
        return real(top, found, *more)

    monkeypatch.setattr(folder, "_entry", swap_first)
    assert capture(before, draft)[0].first_left_out == swapped
    assert b"token" not in take_pieces(draft)


def test_a_file_that_the_user_could_not_read_is_left_out(places):
    before, draft, _ = places
    (before / "private").touch(0o600)
    assert capture(before, draft, uid=os.geteuid() + 1)[0].first_left_out == "private"


@pytest.mark.parametrize("path", [b"../file", b"/file", b"link/file", b".."])
def test_nothing_is_restored_outside(places, tmp_path, path):
    _, draft, after = places
    link = Entry(b"link", "link", 0, 0, 0, b"..")
    with pytest.raises(ValueError, match="leads out"):
        folder.restore([link, replace(link, path=path, kind="file", content=b"")], draft, after, None)
    assert not (tmp_path / "file").exists()


def test_a_damaged_piece_is_not_restored(places):
    before, draft, after = places
    (before / "a").write_text("good")
    _, entries = capture(before, draft)
    (draft / entries[0].content.hex()).write_text("evil")
    with pytest.raises(LookupError, match="damaged"):
        folder.restore(entries, draft, after, None)


def test_too_many_files_are_refused(places, monkeypatch):
    monkeypatch.setattr(folder, "LIMIT_ENTRIES", 2)
    for name in "abc":
        (places[0] / name).touch()
    with pytest.raises(ValueError, match="limit of 2 files"):
        folder.look(places[0])


def test_a_newer_format_is_named(tmp_path, monkeypatch):
    with monkeypatch.context() as newer:
        newer.setattr(manifest, "FORMAT", 2)
        (tmp_path / "manifest").write_bytes(manifest.encode([]))
    with pytest.raises(ValueError, match="format 2"):
        manifest.read(tmp_path / "manifest")


def test_a_piece_that_cannot_be_read_is_refused_to_a_peer_with_its_cause(tmp_path):
    snapshots = Snapshots(BlobStore(tmp_path, 0), None)
    snapshots.pieces.touch()
    with pytest.raises(TaskError, match="its copy cannot be read: Not a directory"):
        snapshots._read_some(iter([bytes(manifest.NAME_BYTES)]))
