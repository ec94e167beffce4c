"""Who this node is."""

from collections.abc import Callable

from msgspec.structs import replace

from edgesched._protocol.advert import Profile
from edgesched._security.credential import keys_of, parse_credential
from edgesched._security.rotation import origin_of
from edgesched._security.token import parse_token
from edgesched._state_dir import Identity
from edgesched._transport.renewable import RenewableContext


class LocalNode:
    """This node's secrets and its profile. Read each when needed: tokens, addresses and devices change."""

    def __init__(self, identity: Identity, profile: Profile) -> None:
        self.profile = profile
        self.origin = origin_of(identity)
        self.token_watchers: list[Callable[[], None]] = []  # told when it switches token, or is left out
        self._unpack(identity)
        self.context = RenewableContext(self.credential)  # for calling other nodes

    def take(self, identity: Identity) -> None:
        before = self.identity
        self._unpack(identity)
        if (identity.token, identity.is_left_out) != (before.token, before.is_left_out):
            self.context.renew(self.credential, identity.trusted)
            for watcher in self.token_watchers:
                watcher()

    def _unpack(self, identity: Identity) -> None:
        self.identity = identity
        self.token = parse_token(identity.token)
        self.credential = parse_credential(identity.node_credential)
        self.operator = parse_credential(identity.operator_credential)
        self.keys = keys_of(self.credential, self.operator)
        self.broker_password = self.token.derive("broker").hex()
        self.profile = replace(self.profile, keys=self.keys)
