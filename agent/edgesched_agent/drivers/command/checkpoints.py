"""Moves a checkpoint between a command's folder and the node's store, also while the command runs."""

import asyncio
import json
import logging
import time
from asyncio.subprocess import PIPE
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from edgesched._errors import Code, TaskError
from edgesched._protocol.commands import Checkpoint, RankCheckpoint
from edgesched._protocol.data import checkpoint_holding, is_snapshot
from edgesched._protocol.wire import Source
from edgesched_agent.drivers.base import DriverContext
from edgesched_agent.drivers.command import packer
from edgesched_agent.process import children
from edgesched_agent.process.users import User
from edgesched_agent.storage.snapshots.folder import Captured, Look, look
from edgesched_coordinator.node.save_schedule import BUSY_AND_OPEN_S, SaveSchedule, next_look_s

log = logging.getLogger(__name__)

LAST = 1 << 30  # the serial of what the folder holds once the command has ended
_MOST_HELD = 3  # of one attempt. More would mean that they come faster than they are copied
_CODES: dict[int, Code] = {packer.CHANGED: "conflict", packer.DAMAGED: "data_lost"}


class CheckpointFolder:
    def __init__(
        self,
        path: Path,
        whose: RankCheckpoint,
        user: User | None,
        context: DriverContext,
        note: Callable[[str], None],
    ) -> None:
        """`whose` names the attempt, and no content."""
        self._path, self._whose, self._user, self._note = path, whose, user, note
        self._store, self._fetcher = context.store, context.fetcher
        self._base: str | None = None  # what it last restored or saved, which is pinned
        self._latest: Checkpoint | None = None  # that it saved
        self._refs: list[str] = []
        self._serial = 0
        self._stamp = 0
        self._told: set[str] = set()

    @property
    def has_earlier(self) -> bool:
        return self._base is not None

    async def restore(self, source: Source) -> None:
        """Raises TaskError."""
        self.build_on(source.digest)
        try:
            blob = str(await self._fetcher.gather("its file", source))
            if is_snapshot(source.digest):
                await self._run("restore", blob, str(self._fetcher.snapshots.pieces))
            else:
                await self._run("unpack", blob)
            self._stamp = (await self._look()).stamp
        except TaskError as error:
            if error.code == "data_lost":  # if it is here, it is damaged, and the next try fetches it
                self._store.cache.remove(source.digest)
            code = "overloaded" if error.code == "too_large" else error.code  # another node may have room
            raise TaskError(code, f"cannot restore the checkpoint: {error.message}") from None

    def build_on(self, digest: str | None) -> None:
        """Keeps that snapshot, so that the next save need not write its pieces. None lets it go."""
        self._store.cache.pin([digest] if digest else [])
        if self._base:
            self._store.cache.unpin([self._base], time.monotonic())
        self._base = digest

    async def keep_saved(self, on_look: Callable[[bool], None]) -> None:
        """Until it is cancelled. `on_look` is told whether a file is being written."""
        schedule, took_s, tried_since = SaveSchedule(self._stamp), 0.0, 0.0
        while True:
            await asyncio.sleep(next_look_s(took_s))
            began = time.monotonic()
            try:
                seen = await self._look()
                took_s = time.monotonic() - began
                on_look(seen.is_being_written)
                if (moment := schedule.looked(*seen, time.monotonic())) and not self._is_ahead():
                    tried_since = tried_since or began
                    await self._save(moment, self._serial + 1)
                    schedule.saved()
                    tried_since = 0.0
            except TaskError as error:
                took_s = time.monotonic() - began
                if error.code != "conflict":
                    self._tell(f"the checkpoint is not being copied: {error.message}")
                    await asyncio.sleep(min(BUSY_AND_OPEN_S, max(10.0, 10 * took_s)))
                elif tried_since and began - tried_since > BUSY_AND_OPEN_S:
                    self._tell("the checkpoint is not being copied: its folder changes too often")

    async def save_last(self) -> Checkpoint | None:
        """Once the command has ended. With None, the task keeps the checkpoint that it has."""
        try:
            if self._base or (await self._look()).stamp:
                await self._save("last", LAST)
        except TaskError as error:
            instead = "the one before" if self._base else "an empty folder"
            self._tell(
                f"the checkpoint was not saved: {error.message}; the next attempt starts from {instead}"
            )
        return self._latest

    def _is_ahead(self) -> bool:
        self._refs = [ref for ref in self._refs if self._store.cache.holding(ref, time.monotonic())]
        return len(self._refs) >= _MOST_HELD

    def _tell(self, problem: str) -> None:
        if problem not in self._told:
            self._told.add(problem)
            self._note(problem)
            log.warning("task %s: %s", self._whose.id, problem)

    async def _look(self) -> Look:
        try:
            return await asyncio.to_thread(look, self._path)
        except FileNotFoundError:
            raise TaskError("conflict", "it changed while it was read") from None
        except (OSError, ValueError) as error:
            raise TaskError("too_large", str(error)) from None

    async def _save(self, moment: str, serial: int) -> None:
        store, snapshots = self._store, self._fetcher.snapshots
        base = await store.checked_path(self._base) if self._base and is_snapshot(self._base) else None
        async with snapshots.draft() as draft:
            made = Captured(*json.loads(await self._run(moment, str(base or ""), str(draft))))
            saved = replace(self._whose.saved, digest=made.digest, size_bytes=made.size_bytes, serial=serial)
            holding, self._serial = checkpoint_holding(replace(self._whose, saved=saved)), serial
            with store.pinned(made.digest):
                await snapshots.add(draft, made.digest, made.size_bytes)
                await store.hold(holding)
                self.build_on(made.digest)
            self._latest = saved
            self._refs.append(holding.ref)
        if made.left_out:
            more = " and more" if made.left_out > 1 else ""
            why = "it holds the command's files, folders, and links within itself"
            self._tell(f"the checkpoint leaves out {made.first_left_out!r}{more}: {why}")

    async def _run(self, verb: str, *paths: str) -> bytes:
        arguments = (verb, json.dumps(self._user), str(self._path), *paths)
        try:
            child = await children.spawn_module(packer.__name__, *arguments, stdout=PIPE, stderr=PIPE)
        except OSError as error:
            raise TaskError("overloaded", f"cannot start a process: {error.strerror}") from None
        try:
            answer, errors = await child.communicate()
        finally:
            await children.stop(child)
        if child.returncode:
            cause = errors.decode(errors="replace").strip().rpartition("\n")[2][:500]
            cause = cause or f"the packer {children.exit_text(child.returncode)}"
            raise TaskError(_CODES.get(child.returncode, "crashed"), cause)
        return answer
