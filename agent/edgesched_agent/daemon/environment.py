"""Makes the agent work in spite of what it inherits: its umask, its limits, and the folders around it.

What cannot be worked around becomes a warning. Folders fill up and vanish, so they are looked at again.
"""

import asyncio
import contextlib
import logging
import os
import resource
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from edgesched._text import size_text
from edgesched_agent.capacity.opencl_icds import find_drivers
from edgesched_agent.config.settings import Settings
from edgesched_agent.node.warnings import Warn
from edgesched_agent.process.folder_checks import (
    FULL,
    NOEXEC,
    folder_fault,
    own_folder,
    pocl_cache,
    spare_caches,
)
from edgesched_agent.process.threads import threaded
from edgesched_agent.storage.formats import DATA_FOLDERS, SPARE_KERNEL_CACHE, SPARE_TMP

log = logging.getLogger(__name__)

_WANTED_FILES = 65_536  # as the service has
_LEAST_FILES = 256
_AGAIN_S = 2.0
_STUCK_S = 5.0


def settle_process() -> None:
    """The agent must be able to use what it makes, and it holds a descriptor for each client and worker."""
    os.umask(os.umask(0o077) & 0o077)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _WANTED_FILES)), hard))


class Findings(NamedTuple):
    variables: dict[str, str]  # that name a folder in place of one which cannot be used
    notes: list[str]  # of those
    problems: dict[str, str]  # by topic


def survey(settings: Settings, environment: Mapping[str, str], *, make: bool) -> Findings:
    """Only with `make` does it make the folders that it chooses."""
    findings = Findings({}, [], {})

    def replace(variable: str, what: str, spare: Path | None, effect: str) -> None:
        if spare:
            findings.variables[variable] = str(spare)
            findings.notes.append(f"{what}, so {spare} is used")
        else:
            advice = f"set {variable} to a folder that can be used"
            findings.problems[variable] = f"{what}, and no other will do, so {effect}; {advice}"

    temporary = Path(environment.get("TMPDIR") or "/tmp")
    if fault := folder_fault(temporary):
        spare = next((path for path in map(Path, ("/tmp", "/var/tmp")) if not folder_fault(path)), None)
        spare = spare or own_folder([settings.state_dir / SPARE_TMP], make=make)
        replace("TMPDIR", f"the temporary folder {temporary} {fault}", spare, "tasks that need one fail")

    cache = pocl_cache(environment)
    if (fault := folder_fault(cache, to_make=True, to_execute=True)) and _has_pocl():
        choices = [settings.state_dir / SPARE_KERNEL_CACHE, *spare_caches(environment)]
        spare = own_folder(choices, to_execute=True, make=make)
        replace("POCL_CACHE_DIR", f"PoCL's cache {cache} {fault}", spare, "kernels fail on the CPU")

    if (limit := resource.getrlimit(resource.RLIMIT_NOFILE)[1]) < _LEAST_FILES:
        findings.problems["open files"] = (
            f"the limit on open files is only {limit}, so workers and connections may fail; "
            "raise it to 1024 or more (`ulimit -n`, or LimitNOFILE)"
        )
    if (limit := resource.getrlimit(resource.RLIMIT_FSIZE)[0]) != resource.RLIM_INFINITY:
        findings.problems["file size"] = (
            f"files are limited to {size_text(limit)}, so larger data, models and kernels fail; "
            "lift the limit (`ulimit -f`, or LimitFSIZE)"
        )
    if problem := _state_problem(settings.state_dir):
        findings.problems["state folder's use"] = problem
    return findings


def _state_problem(folder: Path) -> str | None:
    """Of a state folder that can itself be written."""
    if not os.access(folder, os.W_OK):
        return None
    closed = [
        f"{name}/"
        for name in DATA_FOLDERS
        if not os.access(part := f"{folder}/{name}", os.R_OK | os.W_OK | os.X_OK) and os.access(part, os.F_OK)
    ]
    if closed:
        return (
            f"the agent may not write to {', '.join(closed)} in its state folder {folder}, so tasks and data "
            "fail; give its user all of that folder (`chown -R`, `chmod -R u+rwX`)"
        )
    if folder_fault(folder, to_execute=True) == NOEXEC:
        return (
            f"the state folder {folder} {NOEXEC}, so a command cannot run what it builds in its "
            "scratch folder; remount it, or choose another --state-dir"
        )
    return None


def _has_pocl() -> bool:
    return any("pocl" in driver.source.lower() for driver in find_drivers()[0])


def _made_anew(cache: Path) -> bool:
    """PoCL makes its cache only as it loads, and builds nothing once that is deleted."""
    with contextlib.suppress(OSError):
        if not cache.exists() and _has_pocl():
            cache.mkdir(mode=0o700, parents=True)
            return True
    return False


class Environment:
    """Keeps this process's variables, which its children inherit, on folders that can be used."""

    def __init__(self, settings: Settings, warn: Warn) -> None:
        self._settings = settings
        self._warn = warn
        self._given = dict(os.environ)
        self._findings = Findings({}, [], {})
        self._working_folder = ""
        self._look_on_thread = threaded(self._look)

    async def review(self) -> bool:
        """Returns whether running workers were left with a folder that is no good."""
        try:
            async with asyncio.timeout(_STUCK_S):
                findings, was_deleted = await self._look_on_thread()
        except (OSError, RuntimeError) as error:  # such as no room for a thread, which must not end the agent
            cause = str(error) or "the disk of the home, temporary or working folder does not answer"
            self._warn("stuck", f"the agent's folders could not be looked at, so tasks may hang: {cause}")
            return False
        before = self._findings
        for topic in ("stuck", *before.problems, *findings.problems):
            self._warn(topic, findings.problems.get(topic))
        for note in findings.notes:
            if note not in before.notes:
                log.info("%s", note)
        for name in before.variables.keys() - findings.variables.keys() - self._given.keys():
            del os.environ[name]
        os.environ.update({name: self._given[name] for name in before.variables if name in self._given})
        os.environ.update(findings.variables)
        self._findings = findings
        return was_deleted or findings.variables != before.variables

    async def run(self, renew_workers: Callable[[], None]) -> None:
        while True:
            await asyncio.sleep(_AGAIN_S)
            if await self.review():
                renew_workers()

    def _look(self) -> tuple[Findings, bool]:
        findings = survey(self._settings, self._given, make=True)
        state_dir = self._settings.state_dir
        if (fault := folder_fault(state_dir)) and fault != FULL:  # the coordinator tells of a full disk
            findings.problems["state folder"] = (
                f"the state folder {state_dir} {fault}, so nothing can be stored"
            )
        if not self._enter_working_folder() and self._settings.functions:
            findings.problems["working folder"] = (
                "the agent's working folder was deleted, so functions cannot be imported from it; "
                "restart the agent in the folder that has them"
            )
        return findings, _made_anew(pocl_cache(self._given | findings.variables))

    def _enter_working_folder(self) -> bool:
        """A deployment may delete it, and make it again."""
        with contextlib.suppress(OSError):
            self._working_folder = str(Path.cwd())
            return True
        with contextlib.suppress(OSError):
            os.chdir(self._working_folder)
            return True
        return False
