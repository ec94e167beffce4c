"""A small file system of a test's own, to fill up."""

import errno
import os
import subprocess
from contextlib import contextmanager

import pytest

needs_mounts = pytest.mark.skipif(
    os.geteuid() != 0 or subprocess.run(["unshare", "-m", "true"], check=False).returncode != 0,
    reason="mounting needs root",
)
_SIZE_MIB = 16


class Disk:
    def __init__(self, folder):
        self.folder = folder
        self._filler = folder / "filler"

    def fill(self):
        full = pytest.raises(OSError, check=lambda error: error.errno == errno.ENOSPC)
        with self._filler.open("ab", buffering=0) as file, full:
            for _ in range(_SIZE_MIB + 2):
                file.write(bytes(1 << 20))

    def free(self):
        self._filler.unlink()


@contextmanager
def small_disk(folder, size_mib=_SIZE_MIB):
    folder.mkdir(parents=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size_mib}m,mode=700", "tmpfs", folder], check=True)
    try:
        yield Disk(folder)
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)  # a failed test's agent may still be there
