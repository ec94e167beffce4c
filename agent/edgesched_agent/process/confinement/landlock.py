"""Landlock, by which a process gives up its access to files, and to processes that it did not start."""

import os
import stat
import struct
from collections.abc import Iterable

from edgesched_agent.process.confinement.grants import Grant, opened
from edgesched_agent.process.confinement.libc import syscall

# Versions of its interface.
GUARDS_SIGNALS = 6  # Linux 6.12; abstract sockets too
GUARDS_SOCKETS = 9  # those with a path

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1, 2, 4, 8
_MAKE_DEVICES, _TRUNCATE, _RESOLVE_UNIX = 1 << 6 | 1 << 11, 1 << 14, 1 << 16
_EVERY_RIGHT = (1 << 15) - 1 | _RESOLVE_UNIX  # but ioctl, which a device that may be opened needs
_OF_FILES = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _RESOLVE_UNIX
_READ = _EXECUTE | _READ_FILE | _READ_DIR
_RIGHTS = {
    "read": _READ,
    "use": _READ | _WRITE_FILE | _TRUNCATE | _RESOLVE_UNIX,
    "write": _EVERY_RIGHT & ~_MAKE_DEVICES,
    "share": _EVERY_RIGHT & ~_MAKE_DEVICES & ~_READ_DIR,
}
_SCOPE_SOCKETS_AND_SIGNALS = 3


def version() -> int:
    """0 without Landlock."""
    try:
        return syscall(_CREATE_RULESET, None, 0, _ASK_VERSION)
    except OSError:
        return 0


def restrict(grants: Iterable[Grant]) -> None:
    """Needs the version GUARDS_FILES, and no_new_privs. Raises OSError."""
    known = version()
    handled = _EVERY_RIGHT if known >= GUARDS_SOCKETS else _EVERY_RIGHT & ~_RESOLVE_UNIX
    attributes = struct.pack("QQQ", handled, 0, _SCOPE_SOCKETS_AND_SIGNALS * (known >= GUARDS_SIGNALS))
    ruleset = syscall(_CREATE_RULESET, attributes, len(attributes), 0)
    for grant, descriptor, mode in opened(grants):
        if not stat.S_ISLNK(mode):
            rights = _RIGHTS[grant.access] & handled & (_EVERY_RIGHT if stat.S_ISDIR(mode) else _OF_FILES)
            syscall(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
    syscall(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
