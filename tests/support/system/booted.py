"""A box of the tests' own: systemd as its pid 1, no network but loopback, and a disk that forgets."""

import contextlib
import os
import secrets
import subprocess
from pathlib import Path

import psutil

from tests.support.harness import wait_for

_PATH = "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# It sees the machine's programs through an overlay, the kernel's settings read-only, and no real device.
_BOOT = """
set -e
echo 0 > "$2/cgroup.procs"
exec unshare --cgroup --mount --net --ipc --uts --pid --fork --kill-child sh -ec '
mount -t tmpfs -o mode=755 none "$1"; cd "$1"; mkdir root; mount -t tmpfs -o mode=755 none root
for top in usr etc; do
    mkdir $top $top.work root/$top
    mount -t overlay overlay -o lowerdir=/$top,upperdir=$top,workdir=$top.work root/$top
done
cd root
mkdir -p proc sys dev run root home opt media var/lib var/cache var/log old
mkdir -m 1777 tmp var/tmp; ln -s ../run var/run
for top in bin sbin lib lib64; do ln -s usr/$top $top; done
mount --bind -o ro "$3" media
mount -t proc proc proc; mount --bind -o ro proc/sys proc/sys
mount -t sysfs -o ro sysfs sys; mount -t cgroup2 none sys/fs/cgroup
mount -t tmpfs -o mode=755 none dev; mount -t tmpfs -o mode=755 none run
for name in null zero full random urandom; do touch dev/$name; mount --bind /dev/$name dev/$name; done
pivot_root . old; cd /; umount -l /old
rm -rf /etc/systemd/system/* /lib/systemd/system/*.wants /lib/systemd/system-generators /etc/fstab
rm -rf /usr/lib/python3*/ensurepip /etc/edgesched
mkdir /lib/systemd/system/sysinit.target.wants
ln -s ../systemd-journald.service /lib/systemd/system/sysinit.target.wants/
printf "[Journal]\\nReadKMsg=no\\nAudit=\\n" > /etc/systemd/journald.conf
ln -s /dev/null /etc/systemd/system/systemd-journald-audit.socket
exec setpriv --bounding-set=-sys_time,-sys_module,-sys_rawio,-syslog,-audit_control,-audit_read \\
    /lib/systemd/systemd --unit=multi-user.target
' sh "$@"
"""


def cgroup_parent():
    """Where a cgroup (v2) can be made, if anywhere."""
    own = Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
    folders = (Path(mount, own) for mount in ("/sys/fs/cgroup", "/sys/fs/cgroup/unified"))
    return next((one for one in folders if os.access(one / "cgroup.subtree_control", os.W_OK)), None)


class Booted:
    def __init__(self, folder, media):
        """The folder `media` is its /media."""
        folder.mkdir()
        self._cgroup = cgroup_parent() / f"edgesched-test-{secrets.token_hex(4)}"
        self._cgroup.mkdir()
        self._boot = subprocess.Popen(
            ["sh", "-c", _BOOT, "sh", folder, self._cgroup, media],
            env={"PATH": _PATH, "container": "edgesched-test"},
            stdin=subprocess.DEVNULL,
        )

    def __enter__(self):
        try:
            self._init = wait_for(self._find_init, "systemd to start")
            wait_for(lambda: self.run("systemctl is-active multi-user.target").returncode == 0, "the boot")
        except BaseException:
            self.__exit__()
            raise
        return self

    def _find_init(self):
        assert self._boot.poll() is None, "the box did not boot"
        return next(
            (one for one in psutil.Process(self._boot.pid).children() if one.name() == "systemd"), None
        )

    def __exit__(self, *_):
        self._boot.kill()
        self._boot.wait()

        def is_removed():
            with contextlib.suppress(OSError):
                for folder, _, _ in os.walk(self._cgroup, topdown=False):
                    Path(folder).rmdir()
            return not self._cgroup.exists()

        wait_for(is_removed, "the box's processes to end")

    def run(self, script, stdin=""):
        argv = ["nsenter", f"--target={self._init.pid}", "--all", "sh", "-ec", script]
        environment = {"PATH": _PATH, "HOME": "/root"}
        return subprocess.run(argv, input=stdin, capture_output=True, text=True, env=environment, timeout=240)

    def output(self, script, stdin=""):
        done = self.run(script, stdin)
        assert done.returncode == 0, done.stdout + done.stderr + self.run("journalctl -n 40").stdout
        return done.stdout
