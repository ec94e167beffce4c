"""Takes the copies of deployed files that the coordinator asks this node to hold."""

import logging

from edgesched._errors import TaskError
from edgesched._protocol.wire import Keep
from edgesched_agent.storage.blob_fetcher import BlobFetcher
from edgesched_agent.storage.blob_store import BlobStore

log = logging.getLogger(__name__)


async def keep(request: Keep, store: BlobStore, fetcher: BlobFetcher) -> None:
    """The coordinator sees success in the store's report, and otherwise asks another node."""
    try:
        with store.pinned(request.source.digest):
            await fetcher.gather(request.holding.ref, request.source)
            await store.hold(request.holding)
    except TaskError as error:
        log.warning("cannot keep a copy of a deployed file: %s", error.message)
