"""A client's first packet, with its client id made its own.

A broker ends the connection, and hands over the session, of whoever had the same id. So each id goes under
its user's name. A client with no session to resume gets a fresh one: devices flashed from one image share
their id, and would evict each other for ever.
"""

import asyncio
import secrets
from typing import NamedTuple

from paho.mqtt.properties import VariableByteIntegers

from edgesched._spec import limits

_CONNECT, _CONNACK = 0x10, 0x20
_CONNECT_BYTES = 256 * limits.KIB
_MQTT_5 = 5
_CLEAN, _HAS_WILL, _HAS_PASSWORD, _HAS_USER = 0x02, 0x04, 0x40, 0x80
_NOT_AUTHORISED_3, _NOT_AUTHORISED_5 = 0x05, 0x87
_SESSION_EXPIRY, _REASON, _USER_PROPERTY, _PACKET_BYTES = 0x11, 0x1F, 0x26, 0x27
_FIXED_PROPERTY_BYTES = {_SESSION_EXPIRY: 4, 0x17: 1, 0x19: 1, 0x21: 2, 0x22: 2, _PACKET_BYTES: 4}


class BadLogin(ConnectionError):
    pass


class Login(NamedTuple):
    packet: bytes  # the CONNECT to pass on
    user: str
    password: str
    properties: dict[int, int] | None  # those that are numbers; None before MQTT 5

    def refusal(self, reason: str) -> bytes:
        """A CONNACK that says "not authorised". Only MQTT 5 has room for the reason."""
        if self.properties is None:
            return bytes([_CONNACK, 2, 0, _NOT_AUTHORISED_3])
        code, text = bytes([0, _NOT_AUTHORISED_5]), reason.encode()
        whole = _packet(_CONNACK, code + _sized(bytes([_REASON]) + len(text).to_bytes(2) + text))
        fits = len(whole) <= self.properties.get(_PACKET_BYTES, len(whole))
        return whole if fits else _packet(_CONNACK, code + _sized(b""))


async def read_login(reader: asyncio.StreamReader) -> Login:
    """A CONNECT that cannot be rewritten is never passed on."""
    try:
        header = await reader.readexactly(2)
        if header[0] != _CONNECT:
            raise BadLogin("the first packet is not a CONNECT")
        while header[-1] & 0x80 and len(header) < 5:
            header += await reader.readexactly(1)
        if (length := _Fields(header[1:]).length()) > _CONNECT_BYTES:
            raise BadLogin(f"a CONNECT of {length} bytes is too large")
        return _with_own_id(await reader.readexactly(length))
    except asyncio.IncompleteReadError:
        raise BadLogin("the client left before its login") from None


def _packet(kind: int, body: bytes) -> bytes:
    return bytes([kind]) + _sized(body)


def _sized(data: bytes) -> bytes:
    return bytes(VariableByteIntegers.encode(len(data))) + data  # type: ignore[no-untyped-call]


def _with_own_id(body: bytes) -> Login:
    fields = _Fields(body)
    fields.text()  # the protocol's name
    level, flags = fields.take(2)
    keepalive_s = int.from_bytes(fields.take(2))
    has_properties = level & 0x7F == _MQTT_5  # the top bit marks a bridge
    properties = _numbers(fields.properties()) if has_properties else None
    start, client_id, end = fields.at, fields.text(), fields.at
    if flags & _HAS_WILL:
        if has_properties:
            fields.properties()
        fields.text()
        fields.text()
    user = fields.text() if flags & _HAS_USER else b""
    password = fields.text() if flags & _HAS_PASSWORD else b""
    sent = user.decode(errors="replace"), password.decode(errors="replace"), properties
    if not client_id:
        return Login(_packet(_CONNECT, body), *sent)  # the broker draws one, or refuses
    # With no keep-alive, only the next login with its id would ever end a dead connection.
    if flags & _CLEAN and keepalive_s and not (properties or {}).get(_SESSION_EXPIRY):
        client_id = secrets.token_hex(8).encode()
    own_id = user + b":" + client_id  # no user's name has a colon
    if len(own_id) > 0xFFFF:
        raise BadLogin("the client id is too long")
    return Login(_packet(_CONNECT, body[:start] + len(own_id).to_bytes(2) + own_id + body[end:]), *sent)


def _numbers(properties: bytes) -> dict[int, int]:
    fields, numbers = _Fields(properties), dict[int, int]()
    while fields.at < len(properties):
        (kind,) = fields.take(1)
        if kind in _FIXED_PROPERTY_BYTES:
            numbers.setdefault(kind, int.from_bytes(fields.take(_FIXED_PROPERTY_BYTES[kind])))
        else:
            fields.text()
        if kind == _USER_PROPERTY:
            fields.text()
    return numbers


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
