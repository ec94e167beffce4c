"""A filter of system calls that leaves a process no way to reach a Unix socket of another's.

It stands in for a Landlock that cannot tell one socket from another. The layouts are those of seccomp(2).
"""

import ctypes
import errno
import os
import socket
import struct

from edgesched_agent.process.confinement.libc import call

# Each machine's AUDIT_ARCH, and its numbers of socket and socketpair.
_MACHINES = {"x86_64": (0xC000003E, 41, 53), "aarch64": (0xC00000B7, 198, 199)}
_IO_URING_SETUP, _X32_CALLS = 425, 0x40000000  # each is another way to make a socket
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_NUMBER, _ARCHITECTURE, _FAMILY, _TYPE = 0, 4, 16, 24
_ALLOW, _FAIL = 0x7FFF0000, 0x50000
_PR_SET_SECCOMP, _FILTER = 22, 2


def is_offered() -> bool:
    is_known = os.uname().machine in _MACHINES and struct.calcsize("P") == 8
    return is_known and os.access("/proc/sys/kernel/seccomp/actions_avail", os.F_OK)


def refuse_unix_sockets() -> None:
    """But for pairs of streams, which cannot be connected anew. Needs no_new_privs. Raises OSError."""
    architecture, make_socket, make_pair = _MACHINES[os.uname().machine]
    # An operation, its value, and where to go on if it holds and if not. None is the next step.
    steps: dict[str, tuple[int, int, str | None, str | None]] = {
        "start": (_LOAD, _ARCHITECTURE, None, None),
        "native": (_IF_EQUAL, architecture, None, "absent"),
        "number": (_LOAD, _NUMBER, None, None),
        "x32": (_IF_AT_LEAST, _X32_CALLS, "absent", None),
        "io_uring": (_IF_EQUAL, _IO_URING_SETUP, "absent", None),
        "socket": (_IF_EQUAL, make_socket, None, "pair"),
        "family": (_LOAD, _FAMILY, None, None),
        "unix": (_IF_EQUAL, socket.AF_UNIX, "refuse", "allow"),
        "pair": (_IF_EQUAL, make_pair, None, "allow"),
        "type": (_LOAD, _TYPE, None, None),
        "without flags": (_AND, 0xF, None, None),
        "stream": (_IF_EQUAL, socket.SOCK_STREAM, "allow", None),
        "packets": (_IF_EQUAL, socket.SOCK_SEQPACKET, "allow", "refuse"),
        "allow": (_RETURN, _ALLOW, None, None),
        "refuse": (_RETURN, _FAIL | errno.EACCES, None, None),
        "absent": (_RETURN, _FAIL | errno.ENOSYS, None, None),
    }
    names, code = list(steps), b""
    for following, (operation, value, *targets) in enumerate(steps.values(), start=1):
        jumps = (names.index(target) - following if target else 0 for target in targets)
        code += struct.pack("HBBI", operation, *jumps, value)
    program = ctypes.create_string_buffer(code)
    call("prctl", _PR_SET_SECCOMP, _FILTER, struct.pack("HP", len(steps), ctypes.addressof(program)))
