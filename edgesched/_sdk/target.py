"""Which mesh a client means, and where to start looking for it."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from edgesched._errors import Unreachable
from edgesched._protocol.wire import Addresses
from edgesched._security.credential import Credential, parse_credential
from edgesched._state_dir import CONTACT_FILE, IDENTITY_FILE, Contact, Identity, local_state_dir, read_state
from edgesched._transport.addresses import is_loopback, join_address, split_address
from edgesched._transport.renewable import RenewableContext

StateDir = str | os.PathLike[str] | None
Peers = str | Sequence[str] | None


@dataclass(frozen=True)
class Target:
    credential: Credential
    peers: tuple[Addresses, ...]
    folder: Path | None = None
    node: str | None = None
    # Where a coordinator last said that its nodes are. Later connections, and forked children, start from it.
    learned: list[Addresses] = field(default_factory=list, compare=False)

    def context(self) -> RenewableContext:
        """With a state folder, it follows that folder's agent to each new token."""
        context, read_at = RenewableContext(self.credential), None
        if self.folder is None:
            return context
        path = self.folder / IDENTITY_FILE

        def refresh() -> None:
            nonlocal read_at
            with contextlib.suppress(OSError, ValueError):  # the credential in hand may still work
                stat = path.stat()
                if (stamp := (stat.st_ino, stat.st_mtime_ns, stat.st_size)) != read_at:
                    identity, read_at = read_state(path, Identity), stamp
                    if (
                        identity
                        and identity.retired
                        and identity.operator_credential != context.credential.text()
                    ):
                        context.renew(parse_credential(identity.operator_credential), identity.trusted)

        context.refresh = refresh
        return context

    def contact(self) -> Contact | None:
        """Read anew each time: the local agent may have restarted on other ports."""
        return read_state(self.folder / CONTACT_FILE, Contact) if self.folder else None

    def mdns_bind(self) -> str | None:
        """The interface to browse on. None until the peers that the caller named have led to the mesh."""
        if self.peers and not self.learned:
            return None
        if contact := self.contact():
            return contact.bind
        if self.folder:
            return None  # its agent has not said yet where it listens
        hosts = [split_address(address)[0] for peer in self.learned for address in peer]
        on_loopback = self.credential.loopback or (hosts and all(map(is_loopback, hosts)))
        return os.environ.get("EDGESCHED_BIND") or ("127.0.0.1" if on_loopback else "0.0.0.0")


def find_target(state_dir: StateDir = None, credential: str | None = None, peer: Peers = None) -> Target:
    """Arguments win over variables, and a credential over a state folder. Raises ValueError on bad ones."""
    if credential is None and state_dir is None:
        credential = os.environ.get("EDGESCHED_CREDENTIAL") or None
    if not peer and credential is not None:
        peer = os.environ.get("EDGESCHED_PEER", "")
    written = peer.replace(",", " ").split() if isinstance(peer, str) else peer or ()
    peers = tuple((join_address(*split_address(text)),) for text in written)
    if credential is not None:
        return Target(parse_credential(credential), peers)
    folder = local_state_dir() if state_dir is None else Path(state_dir)
    identity = read_state(folder / IDENTITY_FILE, Identity)
    if identity is None:
        raise Unreachable(
            f"no agent has run with the state folder {folder}, or it was deleted. Start one with "
            "`edgesched agent`, name its folder with --state-dir, or set EDGESCHED_CREDENTIAL"
        )
    return Target(parse_credential(identity.operator_credential), peers, folder, identity.name)
