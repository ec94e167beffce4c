"""What every worker's main program does: take its sockets, read from them, and end."""

import os
import resource
import socket
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn

from edgesched._errors import Failure
from edgesched._spec import limits
from edgesched._transport.framing import LENGTH
from edgesched_agent.process.children import offer_to_oom_killer
from edgesched_agent.process.folder_checks import folder_fault, own_folder, pocl_cache, spare_caches
from edgesched_agent.process.users import find_user

_MESSAGE_CHARACTERS = 16 * limits.KIB


def start() -> list[socket.socket]:
    """The sockets whose descriptors are the program's arguments."""
    sockets = [socket.socket(fileno=int(descriptor)) for descriptor in sys.argv[1:]]
    del sys.argv[1:]
    # Tasks crash workers routinely, and dumps of them would fill a small disk.
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    offer_to_oom_killer()
    return sockets


def keep_from_children(sockets: list[socket.socket]) -> None:
    """Only this process may speak to the pool, not one that a function starts."""
    for each in sockets:
        each.set_inheritable(False)
        os.register_at_fork(after_in_child=each.close)


def switch_user(name: str) -> None:
    """Raises TaskError."""
    if (user := find_user(name)) is None:
        return
    user.become()
    os.environ.update(user.variables())
    # A system user often has no home, and PoCL shows no device unless it can make its cache.
    if folder_fault(pocl_cache(os.environ), to_make=True, to_execute=True) and (
        cache := own_folder(spare_caches(os.environ), to_execute=True)
    ):
        os.environ["XDG_CACHE_HOME"] = str(cache)


def receiver(connection: socket.socket) -> Callable[[], bytes]:
    read = open(connection.fileno(), "rb", 64 * limits.KIB, closefd=False).read  # noqa: SIM115

    def receive() -> bytes:
        header = read(LENGTH.size)
        if len(header) < LENGTH.size:
            os._exit(0)  # the agent is gone, and a driver's exit handlers may hang
        return read(LENGTH.unpack(header)[0])

    return receive


def sendable(failure: Failure) -> Failure:
    """A message may quote a user's text, which need be neither short nor valid Unicode."""
    message = failure.message[:_MESSAGE_CHARACTERS].encode(errors="backslashreplace").decode()
    return Failure(failure.code, message)


def exit_after(work: Callable[[], None]) -> NoReturn:
    try:
        work()
    except Exception:  # noqa: BLE001
        traceback.print_exc()
    finally:
        os._exit(1)  # without waiting for threads that a function left running
