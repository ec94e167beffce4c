"""Keeps the files of kernels and models, and the checkpoints of commands, safe."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from itertools import chain
from typing import TYPE_CHECKING

from edgesched._errors import TaskError
from edgesched._text import size_text
from edgesched_coordinator.data.replication import File, FileReplication, checkpoint_file, deployed_files
from edgesched_coordinator.effects import Send

if TYPE_CHECKING:
    from edgesched_agent.cluster.leader.leader import Leader

_REVIEW_S = 1.0
_NODES_TRIED = 3
_ROOM_S = 5.0  # for a full node to empty its cache, and to say so


class DeployedFiles:
    def __init__(self, leader: Leader) -> None:
        self.file_replication = FileReplication(leader.scheduler.cluster, time.monotonic())
        self._leader = leader
        self._arriving: list[File] = []

    async def run(self) -> None:
        await self._leader.opened.wait()
        while True:
            await asyncio.sleep(_REVIEW_S)
            self._review(time.monotonic())

    def _review(self, now: float) -> None:
        scheduler = self._leader.scheduler
        checkpoints = list(map(checkpoint_file, scheduler.checkpoints()))
        for file in checkpoints:  # a new one has but one copy, so it waits for no absent node
            self._send(self.file_replication.secure(file, now))
        self._send(
            self.file_replication.review(
                chain(self._arriving, deployed_files(scheduler.cluster), checkpoints), now
            )
        )

    @contextlib.asynccontextmanager
    async def secured(self, files: Sequence[File]) -> AsyncIterator[None]:
        """Makes files, which some node must have, safe. Publish the record that names them within."""
        self._arriving += files
        try:
            for file in files:
                await self._secure(file)
            yield
        finally:
            for file in files:
                self._arriving.remove(file)

    async def _secure(self, file: File) -> None:
        leader = self._leader
        await leader.settled(until=lambda: bool(leader.scheduler.cluster.catalog.copies(file.digest)))
        began, had_room = time.monotonic(), False
        while not self.file_replication.is_safe(file):
            if not leader.scheduler.cluster.catalog.copies(file.digest):
                raise TaskError("data_lost", "the node that took the files was lost; try again")
            waited_s, full = time.monotonic() - began, self.file_replication.lacking_room(file)
            had_room = had_room or not full  # a copy on its way uses up the room that it needs
            if waited_s > (_NODES_TRIED * file.patience_s if had_room else _ROOM_S):
                why = f"the disk is too full on {', '.join(full)}" if full else "their logs may say why"
                size = size_text(file.size_bytes)
                raise TaskError("overloaded", f"a file of {size} could not be stored on two nodes: {why}")
            self._send(self.file_replication.secure(file, time.monotonic()))
            await asyncio.sleep(0.02)

    def _send(self, sends: Iterable[Send]) -> None:
        for send in sends:
            self._leader.send(send)
