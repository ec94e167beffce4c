"""Every message on the link, in a module for each conversation. Name them from here, as `wire.Submit`.

Messages are arrays tagged with their class's name, so names and field order are the protocol: add fields
at the end, with defaults, or raise PROTOCOL.
"""

# ruff: noqa: F403, F405
from collections.abc import Callable
from typing import Any, Union

from msgspec import msgpack

from edgesched._protocol.wire.base import *
from edgesched._protocol.wire.blobs import *
from edgesched._protocol.wire.clients import *
from edgesched._protocol.wire.gangs import *
from edgesched._protocol.wire.inference import *
from edgesched._protocol.wire.ledger import *
from edgesched._protocol.wire.members import *
from edgesched._protocol.wire.rotation import *
from edgesched._protocol.wire.votes import *


def _any_of(base: type) -> Any:
    """msgspec decodes by tag only into a union."""
    return Union[*base.__subclasses__()]


decode_message: Callable[[Any], Message] = msgpack.Decoder(_any_of(Message)).decode
decode_opening: Callable[[Any], Opening] = msgpack.Decoder(_any_of(Opening)).decode
