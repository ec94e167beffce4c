"""A node's blobs: the real `BlobCache`, over files that are only names."""

from collections.abc import Callable, Iterable

from edgesched._errors import Failure
from edgesched._protocol.commands import RankCheckpoint
from edgesched._protocol.data import NO_BLOB, Holding, Purpose, checkpoint_holding
from edgesched._protocol.wire import Assign, Keep, Message, NotKept, Source, StoreChanged
from edgesched._spec.task import Output
from edgesched_coordinator.data.blob_cache import BlobCache, StoreClock
from tests.simulator.checks.data import TTL_S
from tests.simulator.site import Site
from tests.simulator.timeline import Process, Violation

BLOB_BYTES = 1000
LARGE = "large"  # begins the id of a task whose output is a blob


def stock(site: Site) -> list[Holding]:
    """Puts data on the disks, in one or two copies: some stored, and some moved there for one task."""
    random, holdings = site.timeline.random, []
    for number in range(5):
        digest = f"{number:032x}"
        purpose: Purpose = "stored" if number < 3 else "input"
        holding = Holding(f"data-{digest}", "default", digest, BLOB_BYTES, "bytes", (BLOB_BYTES,), purpose)
        for name in (random.choice(site.names), random.choice(site.names)):
            site.disks[name].holdings[holding.ref] = holding
        if purpose == "stored":
            site.checker.data.promised[holding.ref] = len(site.checker.data.holders(holding.ref))
        holdings.append(holding)
    return holdings


class Store:
    def __init__(self, site: Site, process: Process, send: Callable[[Message], None]) -> None:
        self._site = site
        self._process = process
        self._disk = site.disks[process.host]
        self._files: set[str] = set()
        self._users: dict[int, set[str]] = {}  # attempt: the digests that it needs
        self._send: Callable[[Message], None] = lambda change: None
        self.cache = BlobCache(site.timeline.random.choice((0, BLOB_BYTES)), self._on_change)
        self._clock = StoreClock(self._disk.stamps_s.values(), now := process.now)
        for holding in sorted(self._disk.holdings.values(), key=lambda one: one.purpose == "deleted"):
            self.cache.add(holding.digest, holding.size_bytes)
            self.cache.hold(self._clock.aged(holding, self._disk.stamps_s.get(holding.ref, 0.0), now), now)
        self._send = send

    def has(self, digest: str) -> bool:
        return digest in self._files

    def need(self, attempt: int, sources: Iterable[Source]) -> None:
        """These must not be evicted, until the next call for the attempt. Pinning them is the cores' job."""
        self._users[attempt] = {source.digest for source in sources}
        if not self._users[attempt]:
            del self._users[attempt]

    def gather(self, sources: Iterable[Source], purpose: str) -> bool:
        """Whether all are here now."""
        return all(self._fetch(source, purpose) for source in sources)

    def save(self, owned: RankCheckpoint, *, at_next_start: bool = False) -> None:
        self._site.checker.checkpoints.saved(owned)
        if at_next_start:
            self._disk.holdings[checkpoint_holding(owned).ref] = checkpoint_holding(owned)
        else:
            self.hold(checkpoint_holding(owned))

    def make_output(self, assign: Assign) -> Output:
        """No two attempts make the same content."""
        site, digest, shape = self._site, f"{assign.attempt:032x}", (BLOB_BYTES,)
        is_kept, ref = site.timeline.chance(0.5), f"data-{digest}"
        purpose: Purpose = "stored" if is_kept else "result"
        site.checker.data.made[ref] = (assign.service, assign.task.id), site.timeline.now, self._disk.name
        self.hold(Holding(ref, assign.account, digest, BLOB_BYTES, "bytes", shape, purpose, TTL_S))
        return Output("bytes", shape, ref=ref, kept=is_kept)

    def keep(self, keep: Keep) -> None:
        self._process.after(2 * self._site.network.delay_s() + self._disk.sync_s, self._keep, keep)

    def _keep(self, keep: Keep) -> None:
        holding = keep.holding
        self.cache.pin({holding.digest})
        if self._disk.full:
            self._send(NotKept(holding.ref, Failure("too_large", "the disk is full")))
        elif holding.digest == NO_BLOB or self._fetch(keep.source, "a second copy"):
            self.hold(holding)
        else:
            self._send(NotKept(holding.ref, Failure("data_lost", "no holder answers")))
        self.cache.unpin({holding.digest}, self._process.now)

    def hold(self, holding: Holding) -> None:
        self.cache.pin({holding.digest})
        if not self.cache.use(holding.digest):
            self.cache.add(holding.digest, holding.size_bytes)
        holding = self._disk.holdings[holding.ref] = self.cache.to_hold(holding, self._process.now)
        self._disk.stamps_s[holding.ref] = self._clock.stamp_s(self._process.now)
        self.cache.hold(holding, self._process.now)
        self.cache.unpin({holding.digest}, self._process.now)

    def _fetch(self, source: Source, purpose: str) -> bool:
        if self.cache.use(source.digest):
            return True
        site, here = self._site, self._process.host
        agents = (site.agents.get(h.node) for h in source.holders if site.network.can_dial(here, h.node))
        if not any(agent and agent.runner.store.has(source.digest) for agent in agents):
            return False
        site.timeline.note("blob fetched", here, purpose)
        self.cache.add(source.digest, source.size_bytes)
        return True

    def _on_change(self, change: StoreChanged) -> None:
        self._files.update(change.blobs)
        for holding in change.holdings:
            self._site.checker.data.held(self._disk.name, holding)
        for ref in change.gone_refs:
            self._disk.stamps_s.pop(ref, None)
            self._site.checker.ref_dropped(self._disk.name, ref)
            if owned := self._disk.holdings.pop(ref).checkpoint:
                self._site.checker.checkpoints.dropped(self._disk.name, owned)
        for digest in change.gone_blobs:
            held = any(holding.digest == digest for holding in self._disk.holdings.values())
            if held or any(digest in digests for digests in self._users.values()):
                raise Violation("blobs kept", f"{self._disk.name} evicted {digest}, which is needed")
            self._site.timeline.note("blob evicted", self._disk.name)
            self._files.remove(digest)
        self._send(change)
