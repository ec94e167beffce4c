"""Checkpoints of the first format, which are tar files."""

import io
import tarfile

import pytest

from edgesched_agent.drivers.command import packer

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
        packer.unpack(forged(*entries), tmp_path / "folder")
    assert [path.name for path in tmp_path.iterdir()] == ["folder"]


def test_a_newer_format_is_named(tmp_path):
    with pytest.raises(ValueError, match="format 2"):
        packer.unpack(forged(("a", tarfile.REGTYPE, ""), header={"EDGESCHED.checkpoint": "2"}), tmp_path)
