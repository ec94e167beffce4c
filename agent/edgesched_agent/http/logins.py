"""Which service a request comes from.

Passwords are stored salted, so a token that comes alone must be tried against each service in turn. That is
done once per service, off the loop; from then on the token is looked up.
"""

import asyncio
import base64
import hashlib
from collections.abc import Callable, Sequence
from weakref import WeakValueDictionary

from aiohttp import web

from edgesched._errors import TaskError
from edgesched._protocol.records import Record, Service
from edgesched_agent.http import limits
from edgesched_agent.mqtt.broker.passwords import verify_password
from edgesched_agent.node.plain_logins import ADVICE, PlainRefusals, allows_plain
from edgesched_agent.node.public_port import exposed_peer
from edgesched_coordinator.cluster.registry import Registry

_TRIES_A_TURN = 64  # on a thread, which goes on even if the client has left


class NeedsTls(Exception):
    def __init__(self) -> None:
        needed = "https://, or the password of a service with the right plaintext"
        super().__init__(f"a login from the network needs {needed}: {ADVICE}")


class Logins:
    def __init__(self, registry: Registry, refusals: PlainRefusals, is_briefed: Callable[[], bool]) -> None:
        self._is_briefed = is_briefed
        self._registry = registry
        self._refusals = refusals
        self._known: dict[bytes, Service] = {}  # by the password's digest; one for each service
        self._users: dict[asyncio.Transport, Service] = {}  # the last on each connection: a proxy's has many
        self._searching = asyncio.Lock()
        # Addresses take turns to search, so that one's wrong tokens do not keep another waiting.
        self._turns: WeakValueDictionary[str | None, asyncio.Lock] = WeakValueDictionary()

    async def caller(self, request: web.Request) -> Service:
        """Raises TaskError, or NeedsTls."""
        authorization, exposed = request.headers.get("Authorization", ""), exposed_client(request)
        try:
            service = await self.service(authorization, request.remote)
        except TaskError as error:
            if not exposed or (authorization and not self._is_briefed()):
                raise self.unless_early(error) if authorization else error from None
            if authorization:
                self._refusals.add(None, "HTTP", exposed)
            raise NeedsTls from None
        if exposed and not allows_plain(service):
            self._refusals.add(service, "HTTP", exposed)
            raise NeedsTls
        if transport := request.transport:
            if len(self._users) >= 2 * limits.CONNECTIONS:
                self._users = {other: user for other, user in self._users.items() if not other.is_closing()}
            self._users[transport] = service
        return service

    def unless_early(self, error: TaskError) -> TaskError:
        """An agent that has just started may lack the records of a service, a model or a version."""
        if self._is_briefed():
            return error
        return TaskError("lost", "this agent has not reached a coordinator since it started; try again")

    async def service(self, authorization: str, address: str | None) -> Service:
        """Raises TaskError."""
        name, password = _read(authorization)
        key = hashlib.sha256(password.encode(errors="surrogatepass")).digest()
        service = self._known.get(key)
        if service is None and name is None:
            async with self._turns.setdefault(address, asyncio.Lock()), self._searching:
                service = self._known.get(key) or self._learn(key, await self._search(password))
        elif service is None and name and (named := self._registry.service(name)):
            service = self._learn(key, _owner(password, [named]))
        service = self._current(service)
        if service is None or name not in (None, service.name):
            raise TaskError("forbidden", "that is not the password of a service, or it was revoked")
        return service

    def cut_revoked(self, news: tuple[Record, ...]) -> None:
        """Also the plain connections of those denied `plaintext`. Their requests are withdrawn."""
        if any(isinstance(record.value, Service) for record in news):
            for transport, user in list(self._users.items()):
                current = self._current(user)
                if current is None or (exposed_peer(transport) and not allows_plain(current)):
                    del self._users[transport]
                    transport.abort()

    def _current(self, service: Service | None) -> Service | None:
        """With the rights that it has now. None if its password no longer works."""
        if service and (known := self._registry.service(service.name)) and not known.revoked:
            return known if known.password_hash == service.password_hash else None
        return None

    def _learn(self, key: bytes, service: Service | None) -> Service | None:
        if service and self._current(service):
            self._known = {k: known for k, known in self._known.items() if known.name != service.name}
            self._known[key] = service
        return service

    async def _search(self, password: str) -> Service | None:
        seen = {service.password_hash for service in self._known.values()}
        others = [s for s in self._registry.values(Service) if not s.revoked and s.password_hash not in seen]
        for start in range(0, len(others), _TRIES_A_TURN):
            if found := await asyncio.to_thread(_owner, password, others[start : start + _TRIES_A_TURN]):
                return found
        return None


def exposed_client(request: web.Request) -> str | None:
    """Its address, if the request crossed a network in the clear."""
    return exposed_peer(request.transport) if request.transport else request.remote


def _owner(password: str, services: Sequence[Service]) -> Service | None:
    return next((service for service in services if verify_password(password, service.password_hash)), None)


def _read(authorization: str) -> tuple[str | None, str]:
    """The name, if there is one, and the password."""
    scheme, _, rest = authorization.strip().partition(" ")
    if scheme.lower() == "bearer":
        return None, rest.strip()
    if scheme.lower() == "basic":
        try:
            name, _, password = base64.b64decode(rest).decode().partition(":")
        except ValueError:
            raise TaskError("forbidden", "a Basic login must be NAME:PASSWORD, in base64") from None
        return name, password
    raise TaskError(
        "forbidden",
        "send a service's password as `Authorization: Bearer PASSWORD`; `edgesched service add` prints one",
    )
