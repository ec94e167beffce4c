"""The files of this node's blobs. `BlobCache` decides which stay.

blobs/DIGEST is the content. refs/REF.json is a holding, written after its blob is synced, so a blob with no
such file may be torn and is removed at start. spool/ has files still being written.
refs/clock has how long agents had run on this store when the last one stopped.

A blob with a made-up name is recipes/NAME.json while it is unsaved, and then blobs/NAME.SHA256. A recipe is
written after the blobs that it reads are synced, and pins them.
"""

import asyncio
import hashlib
import logging
import secrets
import shutil
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from edgesched._errors import TaskError
from edgesched._protocol.data import NO_BLOB, SNAPSHOT, Holding, is_made_up, is_snapshot
from edgesched._protocol.wire import StoreChanged
from edgesched._spec import limits
from edgesched._state_dir import FORMAT, StateError, read_state, sync_path, write_state
from edgesched._text import size_text
from edgesched_agent.storage.lineage import Recipe
from edgesched_coordinator.data.blob_cache import BlobCache, StoreClock

log = logging.getLogger(__name__)

_CLOCK_FILE = "clock"
T = TypeVar("T")


class _SavedHolding(Struct, kw_only=True):
    format: int = FORMAT
    holding: Holding
    clock_s: float = 0.0  # the store's own, when this was saved


class _SavedClock(Struct, kw_only=True):
    format: int = FORMAT
    clock_s: float


def holds_data(folder: Path) -> bool:
    return any((folder / "refs").glob("data-*.json"))


class BlobStore:
    def __init__(
        self, folder: Path, cache_bytes: int, report: Callable[[StoreChanged], None] = lambda _: None
    ) -> None:
        self._report = report
        self.unwanted_watchers: list[Callable[[str], None]] = []  # told of each blob that may go, or has
        self.save: Callable[[str], Awaitable[None]] | None = None  # gives an unsaved blob its file
        self.recipes: dict[str, Recipe] = {}  # of the unsaved blobs, by name
        self.observed: set[str] = set()  # the unsaved blobs that must not be made again
        folder = folder.absolute()  # workers are given these paths, and a function may change directory
        self.spool = folder / "spool"
        self.cache = BlobCache(cache_bytes, self._on_change, self._on_unwanted)
        self._blob_dir, self._ref_dir = folder / "blobs", folder / "refs"
        self._recipe_dir = folder / "recipes"
        self._cache_bytes = cache_bytes
        self._checksums: dict[str, str] = {}  # of saved blobs with made-up names
        self._unchecked: set[str] = set()  # blobs from before this start
        self._writing = asyncio.Lock()
        self._load()

    def path(self, digest: str) -> Path | None:
        return self._file(digest) if self.cache.use(digest) and not self.is_unsaved(digest) else None

    def is_unsaved(self, digest: str) -> bool:
        return digest in self.recipes

    def needs_work(self, digest: str) -> bool:
        """Whether `checked_path` has more to do than `path`."""
        return self.is_unsaved(digest) or digest in self._unchecked

    def sha256(self, digest: str) -> str:
        """Of a blob that has its file."""
        return self._checksums.get(digest, digest.removeprefix(SNAPSHOT))

    async def checked_path(self, digest: str) -> Path | None:
        """For a task, which reads it with no checksum. A blob from before this start is checked once.

        An unsaved one is saved first, which may raise TaskError.
        """
        if self.save is not None and self.is_unsaved(digest):
            await self.save(digest)
        if (path := self.path(digest)) and digest in self._unchecked:
            if await asyncio.to_thread(_digest_of, path) != self.sha256(digest) and digest in self._unchecked:
                log.error("the blob %s is damaged, and is dropped", digest)
                self.cache.remove(digest)
            self._unchecked.discard(digest)
        return self.path(digest)

    @contextmanager
    def pinned(self, *digests: str) -> Iterator[None]:
        self.cache.pin(digests)
        try:
            yield
        finally:
            self.cache.unpin(digests, time.monotonic())

    def make_room(self, size_bytes: int, written_bytes: int = 0) -> None:
        """Empties the cache if need be. Raises TaskError. `written_bytes` of it are in the spool already."""
        if self._room_bytes() + written_bytes < size_bytes:
            self.cache.trim(0, time.monotonic())
            if (room := self._room_bytes() + written_bytes) < size_bytes:
                need, free = size_text(size_bytes), size_text(max(room, 0))
                raise TaskError("too_large", f"the data is {need}, and the node's disk has room for {free}")

    @contextmanager
    def new_file(self, size_bytes: int) -> Iterator[Path]:
        """A path in the spool with room for this much. A full disk, now or later, is a TaskError."""
        self.make_room(size_bytes)
        path = self.spool / secrets.token_hex(8)
        try:
            with _disk_errors():
                yield path
        finally:
            path.unlink(missing_ok=True)

    async def adopt(self, path: Path, digest: str, sha256: str | None = None) -> None:
        """Moves a whole file from the spool into the cache. Pin the digest first.

        A made-up name needs the content's `sha256`.
        """
        if is_made_up(digest):
            assert sha256 is not None
            return await self._adopt_named(path, digest, sha256)
        target = self._file(digest)
        with _disk_errors():
            size_bytes = path.stat().st_size
            if self.cache.use(digest):
                if await asyncio.to_thread(_digest_of, target) == self.sha256(digest):
                    return path.unlink()
                await asyncio.to_thread(sync_path, path)  # it mends a copy that refs may rely on
            path.replace(target)
        self._unchecked.discard(digest)
        return self.cache.add(digest, size_bytes)

    def can_promise(self, inputs: Iterable[str]) -> bool:
        """Recipes pin deleted inputs and cached copies, which must not fill the disk."""
        needed = self._recipe_inputs()
        if all(digest in needed or self.is_unsaved(digest) for digest in inputs):
            return True
        return self.cache.unheld_bytes(needed) <= min(self._cache_bytes, max(self._room_bytes(), 0))

    async def promise(self, recipe: Recipe) -> None:
        """Adds the recipe's outputs as unsaved blobs. Pin them first, and its inputs."""
        files = [path for digest in recipe.order.blobs.values() if (path := self.path(digest))]
        for name in recipe.names:
            self._add_unsaved(name, recipe)

        def tidy(_: object) -> None:
            for name in set(recipe.names).difference(self.recipes):  # the task was stopped meanwhile
                _remove(self._recipe_dir / f"{name}.json")

        writing = asyncio.get_running_loop().run_in_executor(None, self._save_recipe, recipe, files)
        writing.add_done_callback(tidy)
        with _disk_errors():
            await asyncio.shield(writing)

    async def observe(self, digests: Iterable[str]) -> None:
        """Call before anything that was computed from these blobs leaves their device.

        A kernel need not be deterministic, so none of them that is unsaved may be made again after that.
        """
        names, front = set[str](), list(digests)
        while front:
            if (recipe := self.recipes.get(name := front.pop())) and name not in names:
                names.add(name)
                front += recipe.order.blobs.values()
        if names:
            self.observed |= names
            with _disk_errors():
                for name in names:
                    (self._recipe_dir / f"{name}.json").unlink(missing_ok=True)
                await asyncio.to_thread(sync_path, self._recipe_dir)

    async def hold(self, holding: Holding) -> None:
        """Gives a pinned blob a ref. Raises TaskError."""
        if not holding.is_synced:
            return self._hold(self.cache.to_hold(holding, time.monotonic()))
        protected = self.cache.protected_refs
        protected[holding.ref] += 1  # or dropping an earlier version could take this one's file
        try:
            with _disk_errors():
                if holding.digest != NO_BLOB and not self.is_unsaved(holding.digest):
                    await asyncio.to_thread(sync_path, self._file(holding.digest))
                async with self._writing:
                    holding = self.cache.to_hold(holding, time.monotonic())
                    await asyncio.to_thread(self._save, holding)
                    return self._hold(holding)
        finally:
            protected -= Counter([holding.ref])

    def save_clock(self) -> None:
        """For the next agent on this store, if anything here is to expire."""
        if any(holding.ttl_s is not None for holding in self.cache.inventory(time.monotonic()).holdings):
            try:
                write_state(self._ref_dir / _CLOCK_FILE, _SavedClock(clock_s=self._clock_s()))
            except OSError as error:
                log.warning("stored data will expire late, as the disk fails: %s", error.strerror)

    def _clock_s(self) -> float:
        return self._clock.stamp_s(time.monotonic())

    def _hold(self, holding: Holding) -> None:
        self.cache.hold(replace(holding, checksum=self._checksums.get(holding.digest)), time.monotonic())

    def _file(self, digest: str) -> Path:
        checksum = self._checksums.get(digest)
        return self._blob_dir / (f"{digest}.{checksum}" if checksum else digest)

    async def _adopt_named(self, path: Path, name: str, sha256: str) -> None:
        if recipe := self.recipes.get(name):
            await self.observe(recipe.order.blobs.values())
        with _disk_errors():
            size_bytes = path.stat().st_size
            await asyncio.to_thread(sync_path, path)
            path.replace(self._blob_dir / f"{name}.{sha256}")
            await asyncio.to_thread(sync_path, self._blob_dir)  # before the recipe goes
        self._checksums[name] = sha256
        self._unchecked.discard(name)
        self.cache.add(name, size_bytes)
        self._drop_recipe(name)
        self.cache.set_checksum(name, sha256, time.monotonic())

    def _recipe_inputs(self) -> set[str]:
        return {digest for recipe in self.recipes.values() for digest in recipe.order.blobs.values()}

    def _add_unsaved(self, name: str, recipe: Recipe) -> None:
        self.recipes[name] = recipe
        self.cache.pin(recipe.order.blobs.values())
        self.cache.add(name, 0)

    def _save_recipe(self, recipe: Recipe, inputs: list[Path]) -> None:
        for path in (*inputs, self._blob_dir):
            sync_path(path)
        for name in recipe.names:
            write_state(self._recipe_dir / f"{name}.json", recipe)

    def _drop_recipe(self, name: str) -> None:
        self.observed.discard(name)
        if recipe := self.recipes.pop(name, None):
            _remove(self._recipe_dir / f"{name}.json")
            self.cache.unpin(recipe.order.blobs.values(), time.monotonic())

    def _on_change(self, change: StoreChanged) -> None:
        for ref in change.gone_refs:
            _remove(self._ref_dir / f"{ref}.json")
        self._report(change)
        for digest in change.gone_blobs:
            if digest != NO_BLOB:
                _remove(self._file(digest))
            self._checksums.pop(digest, None)
            self._on_unwanted(digest)
            self._drop_recipe(digest)

    def _on_unwanted(self, digest: str) -> None:
        for watcher in self.unwanted_watchers:
            watcher(digest)

    def _room_bytes(self) -> int:
        return shutil.disk_usage(self.spool).free - limits.SPARE_DISK_BYTES

    def _save(self, holding: Holding) -> None:
        sync_path(self._blob_dir)
        saved = _SavedHolding(holding=holding, clock_s=self._clock_s())
        write_state(self._ref_dir / f"{holding.ref}.json", saved)

    def _read_clock_s(self) -> float:
        try:
            saved = read_state(self._ref_dir / _CLOCK_FILE, _SavedClock)
        except StateError:
            saved = None
        return saved.clock_s if saved else 0.0

    def _load(self) -> None:
        if self.spool.exists():
            shutil.rmtree(self.spool)
        for folder in (self.spool, self._blob_dir, self._ref_dir, self._recipe_dir):
            folder.mkdir(mode=0o700, exist_ok=True)
        sizes = {path.stem: path.stat().st_size for path in self._blob_dir.iterdir()}
        self._checksums = {path.stem: path.suffix[1:] for path in self._blob_dir.glob("*.*")}
        recipes, holdings = _read_all(self._recipe_dir, Recipe), _read_all(self._ref_dir, _SavedHolding)
        for name, recipe in recipes.items():
            if name in sizes:  # the agent ended just as it was saved
                _remove(self._recipe_dir / f"{name}.json")
            elif recipe is not None:
                self._add_unsaved(name, recipe)
        readable = [saved for saved in holdings.values() if saved]
        readable.sort(key=lambda saved: saved.holding.purpose == "deleted")  # after what they cover
        now = time.monotonic()
        self._clock = StoreClock([self._read_clock_s(), *(saved.clock_s for saved in readable)], now)
        for holding in (self._clock.aged(saved.holding, saved.clock_s, now) for saved in readable):
            if holding.digest == NO_BLOB or self.is_unsaved(holding.digest):
                self._hold(holding)
            elif (size := sizes.get(holding.digest)) == holding.size_bytes or (
                size and is_snapshot(holding.digest)
            ):
                self._unchecked.add(holding.digest)
                self.cache.add(holding.digest, holding.size_bytes)
                self._hold(holding)
            elif holding.digest in sizes or holding.digest not in recipes:  # or its recipe may yet be read
                log.error("the content of %s is missing or cut short; put it again", holding.ref)
                _remove(self._ref_dir / f"{holding.ref}.json")
        needed = self._recipe_inputs()
        for digest in needed.intersection(sizes):
            self._unchecked.add(digest)
            self.cache.add(digest, sizes[digest])
        if all(recipes.values()) and all(holdings.values()):
            for digest in sizes.keys() - self._unchecked:
                self._file(digest).unlink(missing_ok=True)
                self._checksums.pop(digest, None)
            for digest in (*self.recipes, *needed):
                self.cache.disown(digest)
        self.cache.expire(time.monotonic())


def _read_all(folder: Path, kind: type[T]) -> dict[str, T | None]:
    """By name. None for a file that cannot be read."""
    found: dict[str, T | None] = {}
    for path in folder.glob("*.json"):
        try:
            found[path.stem] = read_state(path, kind)
        except StateError as error:
            log.error("%s; that data cannot be used, and no blob is removed until the file is", error)
            found[path.stem] = None
    return found


def _remove(path: Path) -> None:
    try:
        path.unlink(missing_ok=True)
    except OSError as error:  # a failing card turns read-only
        log.error("cannot remove %s: %s", path, error.strerror)


def _digest_of(path: Path) -> str | None:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        log.error("cannot read %s: %s", path, error.strerror)
        return None


@contextmanager
def _disk_errors() -> Iterator[None]:
    try:
        yield
    except ConnectionError:
        raise
    except OSError as error:
        raise TaskError("too_large", f"the node cannot write to its disk: {error.strerror}") from None
