"""A client's first packet, with its client id made its own.

A broker ends the connection, and hands over the session, of whoever had the same id. So each id goes under
its user's name. A client with no session to resume gets a fresh one: devices flashed from one image share
their id, and would evict each other for ever.
"""

import asyncio
import secrets

from paho.mqtt.properties import VariableByteIntegers

from edgesched._spec import limits

_CONNECT = 0x10
_CONNECT_BYTES = 256 * limits.KIB
_MQTT_5 = 5
_CLEAN, _HAS_WILL, _HAS_USER = 0x02, 0x04, 0x80
_SESSION_EXPIRY, _USER_PROPERTY = 0x11, 0x26
_FIXED_PROPERTY_BYTES = {_SESSION_EXPIRY: 4, 0x17: 1, 0x19: 1, 0x21: 2, 0x22: 2, 0x27: 4}


class BadLogin(ConnectionError):
    pass


async def read_login(reader: asyncio.StreamReader) -> bytes:
    """The CONNECT packet to pass on. One that cannot be rewritten is never passed on."""
    try:
        header = await reader.readexactly(2)
        if header[0] != _CONNECT:
            raise BadLogin("the first packet is not a CONNECT")
        while header[-1] & 0x80 and len(header) < 5:
            header += await reader.readexactly(1)
        if (length := _Fields(header[1:]).length()) > _CONNECT_BYTES:
            raise BadLogin(f"a CONNECT of {length} bytes is too large")
        body = _with_own_id(await reader.readexactly(length))
    except asyncio.IncompleteReadError:
        raise BadLogin("the client left before its login") from None
    return bytes([_CONNECT, *VariableByteIntegers.encode(len(body))]) + body  # type: ignore[no-untyped-call]


def _with_own_id(body: bytes) -> bytes:
    fields = _Fields(body)
    fields.text()  # the protocol's name
    level, flags = fields.take(2)
    keepalive_s = int.from_bytes(fields.take(2))
    has_properties = level & 0x7F == _MQTT_5  # the top bit marks a bridge
    expiry_s = _session_expiry_s(fields.properties()) if has_properties else 0
    start, client_id, end = fields.at, fields.text(), fields.at
    if not client_id:
        return body  # the broker draws one, or refuses
    if flags & _HAS_WILL:
        if has_properties:
            fields.properties()
        fields.text()
        fields.text()
    user = fields.text() if flags & _HAS_USER else b""
    # With no keep-alive, only the next login with its id would ever end a dead connection.
    if flags & _CLEAN and keepalive_s and not expiry_s:
        client_id = secrets.token_hex(8).encode()
    own_id = user + b":" + client_id  # no user's name has a colon
    if len(own_id) > 0xFFFF:
        raise BadLogin("the client id is too long")
    return body[:start] + len(own_id).to_bytes(2) + own_id + body[end:]


def _session_expiry_s(properties: bytes) -> int:
    fields = _Fields(properties)
    while fields.at < len(properties):
        (kind,) = fields.take(1)
        value = fields.take(_FIXED_PROPERTY_BYTES[kind]) if kind in _FIXED_PROPERTY_BYTES else fields.text()
        if kind == _SESSION_EXPIRY:
            return int.from_bytes(value)
        if kind == _USER_PROPERTY:
            fields.text()
    return 0


class _Fields:
    def __init__(self, data: bytes) -> None:
        self.at = 0
        self._data = data

    def take(self, count: int) -> bytes:
        start, self.at = self.at, self.at + count
        if self.at > len(self._data):
            raise BadLogin("a field is longer than its packet")
        return self._data[start : self.at]

    def text(self) -> bytes:
        return self.take(int.from_bytes(self.take(2)))

    def properties(self) -> bytes:
        return self.take(self.length())

    def length(self) -> int:
        length = 0
        for shift in (0, 7, 14, 21):
            (byte,) = self.take(1)
            length |= (byte & 0x7F) << shift
            if byte < 0x80:
                return length
        raise BadLogin("a length has more than four bytes")
