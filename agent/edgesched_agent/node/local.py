"""Who this node is."""

from edgesched._protocol.advert import Profile
from edgesched._security.credential import parse_credential
from edgesched._security.token import parse_token
from edgesched._state_dir import Identity


class LocalNode:
    """This node's secrets and its profile. Read `profile` when needed: addresses and devices change."""

    def __init__(self, identity: Identity, profile: Profile) -> None:
        self.token = parse_token(identity.token)
        self.credential = parse_credential(identity.node_credential)
        self.context = self.credential.context()  # for calling other nodes
        self.broker_password = self.token.derive("broker").hex()
        self.profile = profile
