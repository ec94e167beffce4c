"""Runs a kernel on one device of this box, once for each route by which data reaches a device."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from edgesched._errors import Failure
from edgesched._protocol.advert import Device
from edgesched._protocol.kernels import Choice
from edgesched._spec.task import Arg, Task
from edgesched_agent.child.job import Job, Outcome, Produced, Residence
from edgesched_agent.child.messages import Load, keeps_data
from edgesched_agent.workers.pool import WorkerPool
from edgesched_agent.workers.worker import Group
from edgesched_bitstreams.folder import Folder
from edgesched_bitstreams.manifest import Manifest, to_json
from edgesched_bitstreams.trial import Sample, sample_call

_ACCOUNT = "operator"


class Attempt(NamedTuple):
    route: str
    outcome: Outcome
    problem: str | None


@dataclass(frozen=True)
class Selftest:
    path: Path  # of the kernel's folder
    folder: Folder
    variant: int
    device: Device
    pool: WorkerPool
    scratch: Path

    async def attempts(self) -> AsyncIterator[Attempt]:
        """Stored inputs go first, since a buffer that a kernel has used can hide a fault in new ones."""
        # Each has other numbers, so that none can pass on what the last left in the device's memory.
        samples = (sample_call(self.path, seed=seed) for seed in range(5))
        if keeps_data(self.device):
            sample = next(samples)
            args, paths = self._as_files(sample.args)
            yield await self._try("stored", sample, args, paths)
            yield await self._try("resident", sample, args, {})
            sample = next(samples)
            args, paths = self._as_files(sample.args)
            if failure := await self._prefetch(paths):
                yield Attempt("prefetched", Outcome(failure=failure), failure.message)
            elif paths:
                yield await self._try("prefetched", sample, args, {})
        sample = next(samples)
        yield await self._try("blob", sample, *self._as_files(sample.args))
        sample = next(samples)
        yield await self._try("inline", sample, sample.args, {})
        async for attempt in self._chain(next(samples)):
            yield attempt

    async def _chain(self, sample: Sample) -> AsyncIterator[Attempt]:
        """With every input passed as `inout`, any kernel leaves outputs that it can take as inputs."""
        manifest = self.folder.manifest
        arrays = tuple(replace(one, mode="inout") if one.mode == "in" else one for one in manifest.arrays)
        passed = [replace(arg, mode="inout", keep=True) if arg.mode == "in" else arg for arg in sample.args]
        outcome = await self._run(replace(manifest, arrays=arrays), passed, {}, stays=True)
        if outcome.failure and outcome.failure.code == "invalid":  # a __constant parameter
            return
        made = list(zip(sample.args, outcome.outputs, strict=False))
        outputs = tuple(output for arg, output in made if arg.mode != "in")
        yield self._judge("inout", sample, replace(outcome, outputs=outputs))
        # A kernel is free to use its inputs as scratch space.
        if all(_content(output) == arg.data for arg, output in made if arg.mode == "in"):
            args, paths = self._as_files(sample.args, ("in",))
            yield await self._try("output", sample, args, {} if keeps_data(self.device) else paths)

    def _as_files(
        self, args: Sequence[Arg], modes: tuple[str, ...] = ("in", "inout")
    ) -> tuple[list[Arg], dict[str, str]]:
        """Each file's ref is its digest."""
        named, paths = list(args), {}
        for index, arg in enumerate(args):
            if arg.mode in modes and arg.data:
                digest = hashlib.sha256(arg.data).hexdigest()
                (path := self.scratch / f"input-{index}").write_bytes(arg.data)
                named[index], paths[digest] = replace(arg, data=None, ref=digest), str(path)
        return named, paths

    async def _prefetch(self, paths: dict[str, str]) -> Failure | None:
        for worker in self.pool.workers(Group(_ACCOUNT, "opencl", self.device.id)):
            for digest, path in paths.items():
                if worker.side and (failure := (await worker.side.ask(Load(digest, path))).failure):
                    return failure
        return None

    async def _try(self, route: str, sample: Sample, args: Sequence[Arg], paths: dict[str, str]) -> Attempt:
        stays = route not in ("blob", "inline")  # on the device, after the run
        return self._judge(route, sample, await self._run(self.folder.manifest, args, paths, stays))

    async def _run(
        self, manifest: Manifest, args: Sequence[Arg], paths: dict[str, str], stays: bool
    ) -> Outcome:
        variant = self.folder.kernel.variants[self.variant]
        digests = {arg.ref: arg.ref for arg in args if arg.ref}
        job = Job(
            Task("check", "opencl", manifest.name, args=tuple(args)),
            variant.program,
            paths | {variant.digest: str(self.folder.files[variant.digest].absolute())},
            Choice(to_json(manifest), self.variant, variant.digest),
            Residence(digests) if stays and keeps_data(self.device) else None,
        )
        done: asyncio.Queue[Outcome] = asyncio.Queue(1)
        self.pool.run(job, self.device.id, _ACCOUNT, done.put_nowait)
        return await done.get()

    def _judge(self, route: str, sample: Sample, outcome: Outcome) -> Attempt:
        if outcome.failure:
            return Attempt(route, outcome, outcome.failure.message)
        names = [array.name for array in self.folder.manifest.arrays if array.mode != "in"]
        differences = (
            _difference(name, output, answer, sample.tolerance)
            for name, output, answer in zip(names, outcome.outputs, sample.answers, strict=True)
        )
        return Attempt(route, outcome, next(filter(None, differences), None))


def _content(output: Produced) -> bytes:
    return Path(output.path).read_bytes() if output.path else output.data or b""


def _difference(name: str, output: Produced, answer: NDArray[Any], tolerance: float) -> str | None:
    got = np.frombuffer(_content(output), output.dtype).reshape(output.shape)
    if tolerance:
        right = np.isclose(got, answer, tolerance, tolerance, equal_nan=True)
    else:  # isclose would round 64-bit integers
        right = (got == answer) | ((got != got) & (answer != answer))
    if right.all():
        return None
    first = tuple(int(place) for place in np.unravel_index(np.argmin(right), right.shape))
    return (
        f"{right.size - np.count_nonzero(right):,} of the {right.size:,} elements of {name} are "
        f"wrong; {name}{list(first)} is {got[first]}, but the reference gives {answer[first]}"
    )
