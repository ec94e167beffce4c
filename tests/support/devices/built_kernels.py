"""Kernel folders with binaries in them, as a board's owner makes them, and jobs that call them."""

import hashlib
import json
import shutil

import msgspec

from edgesched._protocol.kernels import Choice
from edgesched._spec.task import Task
from edgesched_agent.child.job import Job
from edgesched_bitstreams import library
from edgesched_bitstreams.folder import read_folder
from edgesched_bitstreams.manifest_file import MANIFEST, read_manifest


def fpga_variant(name):
    manifest = read_manifest(library.folder_of(name) / MANIFEST)
    return next(variant for variant in manifest.variants if variant.is_fpga_source)


def fpga_source(name):
    return (library.folder_of(name) / fpga_variant(name).source).read_text()


def with_binary(folder, name, content, **fields):
    """A copy of a shipped kernel, with `content` as the build of its FPGA source."""
    shutil.copytree(library.folder_of(name), folder)
    launch = {key: v for key, v in msgspec.to_builtins(fpga_variant(name)).items() if key != "source"}
    return add_binary(folder, content, **launch | fields)


def add_binary(folder, content, binary="image.bin", **fields):
    (folder / binary).write_bytes(content)
    fields = {"binary": binary, "sha256": hashlib.sha256(content).hexdigest(), **fields}
    with (folder / MANIFEST).open("a") as manifest:
        manifest.write("\n[[variants]]\n" + "".join(f"{key} = {_toml(v)}\n" for key, v in fields.items()))
    return folder


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_toml(inner)}" for key, inner in value.items()) + "}"
    return json.dumps(value)


def job_for(folder, args, variant=-1, **fields):
    """What the runner gives a pool for a call of the folder's kernel."""
    read = read_folder(folder)
    index = variant % len(read.kernel.variants)
    chosen = read.kernel.variants[index]
    task = Task("t", "opencl", read.kernel.name, args=tuple(args), **fields)
    paths = {chosen.digest: str(read.files[chosen.digest])}
    return Job(task, chosen.program, paths, Choice(read.kernel.manifest, index, chosen.digest))


def run_job(harness, job):
    """The outcome, on the device of a tests.support.pool.PoolHarness."""

    async def run():
        done = harness.loop.create_future()
        harness.pool.run(job, harness.device.device.id, "lab", done.set_result)
        return await done

    return harness.wait(run())
