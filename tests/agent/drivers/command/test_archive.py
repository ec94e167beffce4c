import hashlib
import io
import os
import tarfile

import pytest

from edgesched_agent.drivers.command import archive

HEADER = {"EDGESCHED.checkpoint": "1"}


def forged(*entries, header=HEADER):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", pax_headers=header) as tar:
        for name, kind, target in entries:
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = kind, target
            tar.addfile(entry)
    file.seek(0)
    return file


def test_a_folder_comes_back_with_its_names_modes_and_times(tmp_path):
    before, after = tmp_path / "before", tmp_path / "after"
    (before / "deep/empty").mkdir(parents=True)
    after.mkdir()
    name = "deep/" + "é" * 100 + os.fsdecode(b"\xff\n")
    (before / name).write_bytes(b"weights" * 400_000)
    (before / name).chmod(0o4750)
    os.utime(before / name, (5, 1000.5))
    (before / "relative").symlink_to(name)
    (before / "absolute").symlink_to(before / "deep")
    (before / "out").symlink_to(tmp_path)
    file, skipped = io.BytesIO(), []
    assert archive.pack(before, file, skipped.append) == hashlib.sha256(file.getvalue()).hexdigest()
    assert skipped == ["out"]
    file.seek(0)
    archive.unpack(file, after)
    assert (after / "relative").read_bytes() == b"weights" * 400_000
    assert ((after / name).stat().st_mode & 0o7777, (after / name).stat().st_mtime) == (0o750, 1000.5)
    assert (after / "absolute/empty").resolve(strict=True) == after.resolve() / "deep/empty"


def test_an_emptied_folder_comes_back_empty(tmp_path):
    file = io.BytesIO()
    archive.pack(tmp_path, file, pytest.fail)
    file.seek(0)
    archive.unpack(file, tmp_path)
    assert archive.measure(tmp_path) == 0


@pytest.mark.parametrize(
    "entries",
    [
        [("../file", tarfile.REGTYPE, "")],
        [("link", tarfile.SYMTYPE, ".."), ("link/file", tarfile.REGTYPE, "")],
        [("first", tarfile.SYMTYPE, "second/.."), ("second", tarfile.SYMTYPE, ".")],
        [("link", tarfile.LNKTYPE, "../file")],
        [("pipe", tarfile.FIFOTYPE, "")],
    ],
)
def test_nothing_leads_outside(tmp_path, entries):
    (tmp_path / "folder").mkdir()
    with pytest.raises(ValueError, match=r"leads out|is not a file"):
        archive.unpack(forged(*entries), tmp_path / "folder")
    assert [path.name for path in tmp_path.iterdir()] == ["folder"]


def test_a_newer_format_is_named(tmp_path):
    with pytest.raises(ValueError, match="format 2"):
        archive.unpack(forged(("a", tarfile.REGTYPE, ""), header={"EDGESCHED.checkpoint": "2"}), tmp_path)


def test_too_many_files_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "LIMIT_ENTRIES", 2)
    for name in "abc":
        (tmp_path / name).touch()
    with pytest.raises(ValueError, match="limit of 2 files"):
        archive.measure(tmp_path)
