"""The Unix groups that open this box's GPUs and FPGAs."""

import contextlib

from edgesched_agent.ops.install.system import System

_USUAL = ("video", "render")  # even with no device yet: a card may come later
_DEVICE_FILES = (
    "dri/*",
    "kfd",
    "accel/*",
    "nvidia*",
    "nvhost*",
    "nvmap",
    "mali*",
    "galcore",
    "apex_*",
    "xclmgmt*",
    "xfpga/*",
    "xdma*",
    "fpga*",
    "dfl-*",
    "intel-fpga*",
    "acl*",
)


def device_groups(system: System) -> list[str]:
    """Only those that exist: systemd refuses to start a unit that names another."""
    gids = set()
    for path in (path for pattern in _DEVICE_FILES for path in system.root.glob(f"dev/{pattern}")):
        with contextlib.suppress(OSError):
            if path.is_char_device():
                gids.add(str(path.stat().st_gid))
    gids.discard("0")
    return sorted(name for name, row in system.rows_of("group").items() if name in _USUAL or row[2] in gids)
