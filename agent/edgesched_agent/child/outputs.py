"""A job's outputs on their way out of the worker: small ones inline, the others as files."""

import errno
import hashlib
from collections.abc import Iterable

from edgesched._errors import TaskError
from edgesched._spec import limits
from edgesched._text import size_text
from edgesched_agent.child.files import FILES
from edgesched_agent.child.job import Produced

Content = bytes | bytearray | memoryview  # a view is flat, and of single bytes
RawOutput = tuple[str, tuple[int, ...], Content, bool]  # dtype, shape, content, keep
_AnyOutput = tuple[str, tuple[int, ...], Content | str, bool]  # an unsaved one has a name for its content


def produce(outputs: Iterable[_AnyOutput], spool_prefix: str) -> tuple[Produced, ...]:
    """If this fails part of the way, the pool deletes the files."""
    produced: list[Produced] = []
    room = limits.INLINE_TOTAL_BYTES
    for dtype, shape, content, keep in outputs:
        if isinstance(content, str):
            produced.append(Produced(dtype, shape, None, None, content, keep))
        elif keep or len(content) > limits.INLINE_BYTES or len(content) > room:
            path = _spool(content, spool_prefix, len(produced))
            digest = "" if FILES.agent_hashes else hashlib.sha256(content).hexdigest()
            produced.append(Produced(dtype, shape, None, path, digest, keep))
        else:
            room -= len(content)
            produced.append(Produced(dtype, shape, bytes(content)))
    return tuple(produced)


def _spool(content: Content, spool_prefix: str, index: int) -> str:
    path = f"{spool_prefix}{index}"
    try:
        with open(path, "wb", opener=FILES.opener) as file:
            file.write(content)
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        problem = "has no room for" if full else "could not store"
        raise TaskError(
            "overloaded" if full else "crashed",
            f"the node's disk {problem} output {index} ({size_text(len(content))}): {error.strerror}",
        ) from error
    return path
