"""Saves the checkpoint folders of the commands that were running when this agent last died.

attempts/NAME.json says whose the folder in commands/NAME is. It is not synced: after a power cut, files
may be torn with no sign of it, so only what was saved before counts.
"""

import asyncio
import contextlib
import logging
import time
from pathlib import Path

import msgspec
from msgspec import Struct

from edgesched._protocol.commands import Checkpoint, RankCheckpoint
from edgesched._state_dir import FORMAT, StateError, read_state
from edgesched_agent.drivers.base import DriverContext
from edgesched_agent.drivers.command import STATE_FOLDER, cgroup, folders
from edgesched_agent.drivers.command.checkpoints import CheckpointFolder
from edgesched_agent.process.users import User

log = logging.getLogger(__name__)


class AttemptFile(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    boot: str
    whose: RankCheckpoint
    folder: str
    user: User | None
    is_torn: bool = False  # a file was being written at the last look, and there is an earlier checkpoint


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def write(entry: Path, attempt: AttemptFile) -> None:
    """Without it, the task still has what was saved while it ran."""
    with contextlib.suppress(OSError):
        (path := _path(entry)).parent.mkdir(0o700, exist_ok=True)
        path.with_suffix(".new").write_bytes(msgspec.json.encode(attempt))
        path.with_suffix(".new").replace(path)


def remove(entry: Path) -> None:
    """The file first, so that a folder which is half deleted is never taken for a checkpoint."""
    with contextlib.suppress(OSError):
        _path(entry).unlink()
    folders.remove(entry)


class Recovery:
    def __init__(self, context: DriverContext) -> None:
        self._context = context
        self._left = {entry: _read(entry) for entry in context.settings.state_dir.glob(f"{STATE_FOLDER}/*")}
        self._done = asyncio.Event()
        self._recovered: list[RankCheckpoint] = []

    async def run(self) -> None:
        try:
            for entry, attempt in self._left.items():
                if attempt:
                    cgroup.kill(cgroup.path_for(entry.name))
                    await self._save(attempt)
                await asyncio.to_thread(remove, entry)
        finally:
            self._done.set()

    async def finished(self) -> None:
        if any(self._left.values()):
            await self._done.wait()

    async def newer(self, whose: RankCheckpoint, than: Checkpoint | None) -> Checkpoint | None:
        """For an attempt that was assigned before the coordinator could hear of what is recovered."""
        if not any(one and _is_before(one.whose, whose) for one in self._left.values()):
            return None
        await self._done.wait()
        found = (one.saved for one in self._recovered if _is_before(one, whose))
        best = max(found, key=lambda saved: saved.order, default=None)
        is_newer = best and (than is None or best.order > than.order)
        return best if best and is_newer and self._context.store.path(best.digest) else None

    async def _save(self, attempt: AttemptFile) -> None:
        whose = attempt.whose
        folder = CheckpointFolder(Path(attempt.folder), whose, attempt.user, self._context, lambda _: None)
        held = (one.checkpoint for one in self._context.store.cache.inventory(time.monotonic()).holdings)
        earlier = [one.saved for one in held if one and _place(one) == _place(whose)]
        folder.build_on(max(earlier, key=lambda saved: saved.order).digest if earlier else None)
        if saved := await folder.save_last():
            log.info("recovered the checkpoint of task %s", whose.id)
            self._recovered.append(msgspec.structs.replace(whose, saved=saved))
        folder.build_on(None)


def _place(one: RankCheckpoint) -> tuple[str, bytes, int]:
    return *one.owner, one.rank


def _is_before(one: RankCheckpoint, other: RankCheckpoint) -> bool:
    return _place(one) == _place(other) and one.saved.dispatches < other.saved.dispatches


def _path(entry: Path) -> Path:
    return entry.parent.with_name("attempts") / f"{entry.name}.json"


def _read(entry: Path) -> AttemptFile | None:
    """None unless its folder is safe to use."""
    with contextlib.suppress(StateError):
        if (
            (attempt := read_state(_path(entry), AttemptFile))
            and attempt.boot == boot_id()
            and not attempt.is_torn
        ):
            return attempt
    return None
