"""The parts that the leader and the runner are not yet handed one by one."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from edgesched._protocol.advert import Profile
from edgesched_agent.config.settings import Settings
from edgesched_agent.node.local import LocalNode
from edgesched_agent.node.uplink import Uplink
from edgesched_agent.node.warnings import Warn
from edgesched_agent.serving.node_serving import NodeServing
from edgesched_agent.storage.blob_fetcher import BlobFetcher
from edgesched_agent.storage.blob_store import BlobStore
from edgesched_agent.storage.logs import Logs
from edgesched_agent.storage.record_store import RecordStore

if TYPE_CHECKING:
    from edgesched._routing.router import Router


@dataclass
class Node:
    settings: Settings
    local: LocalNode
    uplink: Uplink
    serving: NodeServing
    records: RecordStore
    store: BlobStore
    fetcher: BlobFetcher
    logs: Logs
    warn: Warn

    def __post_init__(self) -> None:
        self.token, self.credential, self.context = (
            self.local.token,
            self.local.credential,
            self.local.context,
        )
        self.broker_password, self.announced = self.local.broker_password, self.uplink.announced
        self.joined = self.uplink.joined

    @property
    def profile(self) -> Profile:
        return self.local.profile

    @property
    def has_followed(self) -> bool:
        return self.uplink.has_followed

    @property
    def router(self) -> "Router":
        return self.serving.router
