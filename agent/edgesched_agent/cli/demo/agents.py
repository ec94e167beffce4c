"""The demo's agents: real processes, of which nothing is left afterwards."""

import asyncio
import contextlib
import ctypes
import tempfile
from asyncio.subprocess import Process
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

import psutil

from edgesched._security.token import new_token
from edgesched_agent.config.exits import Failed
from edgesched_agent.process import children

_PR_SET_CHILD_SUBREAPER = 36
_LOG_LINES = 12


class Agents:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._token = new_token("demo")
        self._running: dict[str, Process] = {}

    def state_dir(self, name: str) -> Path:
        return self._folder / name

    async def start(self, name: str) -> None:
        environment = {
            "EDGESCHED_TOKEN": self._token.text(),
            # Drivers cache the kernels that they build.
            "XDG_CACHE_HOME": str(self._folder / "cache"),
            "CUDA_CACHE_PATH": str(self._folder / "cache"),
            "TMPDIR": str(self._folder),
        }
        with self._log(name).open("wb") as log:
            self._running[name] = await children.spawn_module(
                *("edgesched_agent", "agent", "--name", name, "--state-dir", str(self.state_dir(name))),
                *("--bind", "127.0.0.1", "--port", "0", "--mqtt-port", "0"),
                environment=environment,
                stdout=log,
                stderr=log,
            )

    async def kill(self, name: str) -> None:
        await children.stop(self._running.pop(name))

    async def kill_all(self) -> None:
        await asyncio.gather(*map(self.kill, list(self._running)))

    def check(self) -> None:
        """Raises if an agent has ended by itself."""
        for name, process in self._running.items():
            if process.returncode is not None:
                raise Failed(f"the agent {name} {children.exit_text(process.returncode)}\n{self.logs()}")

    def logs(self) -> str:
        return "\n".join(
            f"  {name}: {line}"
            for name in self._running
            for line in self._log(name).read_text(errors="replace").splitlines()[-_LOG_LINES:]
        )

    def _log(self, name: str) -> Path:
        return self._folder / f"{name}.log"


@contextlib.asynccontextmanager
async def running_agents(names: Sequence[str]) -> AsyncIterator[Agents]:
    # A killed agent's broker and workers become this process's children, so it can see them gone.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    inherited = psutil.Process().children()  # from a shell that ran this with exec
    with tempfile.TemporaryDirectory(prefix="edgesched-demo-") as folder:
        agents = Agents(Path(folder))
        try:
            for name in names:
                await agents.start(name)
            yield agents
        finally:
            try:
                await agents.kill_all()
            finally:
                _reap_descendants(inherited)


def _reap_descendants(spared: list[psutil.Process]) -> None:
    for _ in range(5):  # the children of each round's dead are the next round's
        orphans = [child for child in psutil.Process().children() if child not in spared]
        if not orphans:
            return
        for orphan in orphans:
            with contextlib.suppress(psutil.NoSuchProcess):
                orphan.kill()
        psutil.wait_procs(orphans, timeout=1)
