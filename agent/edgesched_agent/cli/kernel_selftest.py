"""Runs a kernel on one device of this box, once for each route by which data reaches a device."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace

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
from edgesched_bitstreams.trial import sample_call

if TYPE_CHECKING:
    from numpy.typing import NDArray

_ACCOUNT = "operator"


class Attempt(NamedTuple):
    route: str
    outcome: Outcome
    problem: str | None


class _Sample(NamedTuple):
    args: tuple[Arg, ...]
    answers: "list[NDArray[Any]]"
    tolerance: float


class Trial:
    def __init__(
        self, path: Path, folder: Folder, variant: int, device: Device, pool: WorkerPool, scratch: Path
    ) -> None:
        self._path = path
        self._folder = folder
        self._variant = variant
        self._device = device
        self._pool = pool
        self._scratch = scratch
        self._samples = 0

    async def attempts(self) -> AsyncIterator[Attempt]:
        """Stored inputs go first, since a buffer that a kernel has used can hide a fault in new ones."""
        if keeps_data(self._device):
            sample = self._sample()
            args, paths = self._as_files(sample.args)
            yield await self._try("stored", sample, args, paths, stays=True)
            yield await self._try("resident", sample, args, {}, stays=True)
            sample = self._sample()
            args, paths = self._as_files(sample.args)
            if failure := await self._prefetch(paths):
                yield self._judge("prefetched", sample, Outcome(failure=failure))
            elif paths:
                yield await self._try("prefetched", sample, args, {}, stays=True)
        sample = self._sample()
        yield await self._try("blob", sample, *self._as_files(sample.args))
        sample = self._sample()
        yield await self._try("inline", sample, sample.args, {})
        async for attempt in self._chain():
            yield attempt

    async def _chain(self) -> AsyncIterator[Attempt]:
        """With every input passed as `inout`, any kernel leaves outputs that it can take as inputs."""
        manifest, sample = self._folder.manifest, self._sample()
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
            yield await self._try(
                "output", sample, args, {} if keeps_data(self._device) else paths, stays=True
            )

    def _sample(self) -> _Sample:
        """Each has other numbers, so that none can pass on what the last left in the device's memory."""
        self._samples += 1
        return _Sample(*sample_call(self._path, seed=self._samples - 1))

    def _as_files(
        self, args: Sequence[Arg], modes: tuple[str, ...] = ("in", "inout")
    ) -> tuple[list[Arg], dict[str, str]]:
        """Each file's ref is its digest."""
        named, paths = list(args), {}
        for index, arg in enumerate(args):
            if arg.mode in modes and arg.data:
                digest = hashlib.sha256(arg.data).hexdigest()
                (path := self._scratch / f"input-{index}").write_bytes(arg.data)
                named[index], paths[digest] = replace(arg, data=None, ref=digest), str(path)
        return named, paths

    async def _prefetch(self, paths: dict[str, str]) -> Failure | None:
        for worker in self._pool.workers(Group(_ACCOUNT, "opencl", self._device.id)):
            for digest, path in paths.items():
                if worker.side and (failure := (await worker.side.ask(Load(digest, path))).failure):
                    return failure
        return None

    async def _try(
        self, route: str, sample: _Sample, args: Sequence[Arg], paths: dict[str, str], *, stays: bool = False
    ) -> Attempt:
        return self._judge(route, sample, await self._run(self._folder.manifest, args, paths, stays=stays))

    async def _run(
        self, manifest: Manifest, args: Sequence[Arg], paths: dict[str, str], *, stays: bool
    ) -> Outcome:
        variant = self._folder.kernel.variants[self._variant]
        digests = {arg.ref: arg.ref for arg in args if arg.ref}
        job = Job(
            Task("check", "opencl", manifest.name, args=tuple(args)),
            variant.program,
            paths | {variant.digest: str(self._folder.files[variant.digest].absolute())},
            Choice(to_json(manifest), self._variant, variant.digest),
            Residence(digests) if stays and keeps_data(self._device) else None,
        )
        done: asyncio.Queue[Outcome] = asyncio.Queue(1)
        self._pool.run(job, self._device.id, _ACCOUNT, done.put_nowait)
        return await done.get()

    def _judge(self, route: str, sample: _Sample, outcome: Outcome) -> Attempt:
        if outcome.failure:
            return Attempt(route, outcome, outcome.failure.message)
        names = [array.name for array in self._folder.manifest.arrays if array.mode != "in"]
        differences = (
            _difference(name, output, answer, sample.tolerance)
            for name, output, answer in zip(names, outcome.outputs, sample.answers, strict=True)
        )
        return Attempt(route, outcome, next(filter(None, differences), None))


def _content(output: Produced) -> bytes:
    return Path(output.path).read_bytes() if output.path else output.data or b""


def _difference(name: str, output: Produced, answer: "NDArray[Any]", tolerance: float) -> str | None:
    import numpy as np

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
