"""Requests and answers that are too large for one frame."""

import msgspec

from edgesched._errors import TaskError
from edgesched._protocol.wire import Message, Part, decode_message
from edgesched._spec import limits
from edgesched._text import size_text
from edgesched._transport.link import Link

_ENVELOPE_BYTES = limits.MIB  # names and shapes, beside the tensors' own bytes


def too_large(what: str, size_bytes: int) -> TaskError:
    limit = size_text(limits.INFERENCE_BYTES)
    return TaskError("too_large", f"{what} is {size_text(size_bytes)}, and the limit is {limit}")


def send_whole(link: Link, message: Message) -> None:
    """Raises TaskError, with nothing sent, if it is over the limit."""
    try:
        link.send(message)
    except TaskError:
        whole = msgspec.msgpack.encode(message)
        if len(whole) > limits.INFERENCE_BYTES + _ENVELOPE_BYTES:
            raise too_large("the message", len(whole)) from None
        for start in range(0, len(whole), limits.CHUNK_BYTES):
            end = start + limits.CHUNK_BYTES
            link.send(Part(whole[start:end], end >= len(whole)))


class Assembler:
    """One for each link."""

    def __init__(self) -> None:
        self._whole = bytearray()

    def add(self, part: Part) -> Message | None:
        """The message, with its last part. After a TaskError the link is of no more use."""
        whole, self._whole = self._whole, bytearray()
        if (size_bytes := len(whole) + len(part.data)) > limits.INFERENCE_BYTES + _ENVELOPE_BYTES:
            raise too_large("the message so far", size_bytes)
        whole += part.data
        if not part.last:
            self._whole = whole
            return None
        try:
            return decode_message(whole)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise TaskError("invalid", f"a malformed message: {error}") from None
