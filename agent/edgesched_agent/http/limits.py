"""The bounds of the HTTP port. docs/reference/limits.md lists them."""

from edgesched._spec.limits import INFERENCE_BYTES, MIB

CONNECTIONS = 512  # half of the files that a process may have open by default
IDLE_S = 75.0  # longer than the minute for which proxies keep a connection
BODY_BYTES = INFERENCE_BYTES  # as sent, and once inflated
HELD_BYTES = 2 * BODY_BYTES  # the bodies of all requests that are not yet answered
JSON_BYTES = 32 * MIB  # of a request: one pass over it must take far less than a node may be silent
TENSORS = 4096  # inputs and outputs that one request names
STRINGS = 1_000_000  # in one input
