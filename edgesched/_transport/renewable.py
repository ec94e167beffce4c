"""A TLS context whose credential can be replaced while it is in use, as when the token is rotated."""

import ssl
from collections.abc import Callable, Collection
from typing import Any, Self
from weakref import WeakSet

from edgesched._security.credential import Credential
from edgesched._transport.link import Link

REPLACED = "the mesh's token was replaced"


class RenewableContext(ssl.SSLContext):
    """Has the current credential's context make each connection, and knows the links that came of them."""

    def __new__(cls, credential: Credential, *, server: bool = False) -> Self:
        return super().__new__(cls, ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)

    def __init__(self, credential: Credential, *, server: bool = False) -> None:
        self.refresh: Callable[[], None] = lambda: None  # is called before each connection, and may `renew`
        self.credential = credential
        self._is_server = server
        self._current = credential.context(server=server)
        self._links: WeakSet[Link] = WeakSet()

    def wrap_bio(self, *args: Any, **options: Any) -> ssl.SSLObject:
        """All that an event loop asks of a context."""
        self.refresh()
        return self._current.wrap_bio(*args, **options)

    def track(self, link: Link) -> None:
        """Raises ConnectionError for a link whose handshake began under the previous credential."""
        if link.tls_context is not self._current:
            link.abort(REPLACED)
            raise ConnectionError(REPLACED)
        self._links.add(link)

    def renew(self, credential: Credential, trusted: Collection[str]) -> None:
        """Ends every link, but for those whose other end has a `trusted` key."""
        self.credential, self._current = credential, credential.context(server=self._is_server)
        for link in list(self._links):
            if link.peer_key not in trusted:
                link.abort(REPLACED)
