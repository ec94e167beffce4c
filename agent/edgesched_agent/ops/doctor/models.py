"""onnxruntime, and whether it really runs a model on this box's GPUs."""

import asyncio
import tempfile
from collections.abc import Sequence
from importlib.metadata import distributions
from pathlib import Path

from edgesched._errors import TaskError
from edgesched._protocol.providers import providers_for, runtime_for
from edgesched_agent.capacity.local_device import LocalDevice
from edgesched_agent.capacity.probe import probe_devices
from edgesched_agent.capacity.providers import find_providers
from edgesched_agent.capacity.visibility import device_variables
from edgesched_agent.ops.doctor.context import CheckContext
from edgesched_agent.ops.doctor.finding import Finding, failure, ok, warning
from edgesched_agent.serving.messages import Load
from edgesched_agent.serving.tiny_models import convolution
from edgesched_agent.serving.worker import ReplicaWorker

# These all install into one folder.
_PACKAGES = ("onnxruntime", *(f"onnxruntime-{kind}" for kind in ("gpu", "openvino", "migraphx", "rocm")))


async def check_models(context: CheckContext) -> list[Finding]:
    if not (installed := find_providers()):
        return [ok("onnxruntime is not installed, so this node runs no models")]
    if len(packages := [name for name in _PACKAGES if any(distributions(name=name))]) > 1:
        problem = f"{' and '.join(packages)} are installed together, and overwrite each other's files"
        fix = f"Run `pip uninstall {' '.join(packages)}`, install one of them again, and restart the agent"
        return [failure(problem, fix)]
    devices, _ = await probe_devices("", context.settings.devices)
    alike: dict[tuple[str, str], LocalDevice] = {}
    for local in devices:
        if runtime_for(local.device):
            alike.setdefault((local.device.vendor, local.device.name), local)
    findings = await asyncio.gather(*(_check_gpu(local, devices, installed) for local in alike.values()))
    if not findings and (unused := [name for name in installed if name not in ("OpenVINO", "CPU")]):
        problem = f"onnxruntime has {unused[-1]}, but no GPU was found, so models run on the CPU"
        return [warning(problem, "Check that the GPU's driver is loaded, or declare it with --device gpu:1")]
    return findings or [ok("onnxruntime is installed, and models run on the CPU")]


async def _check_gpu(local: LocalDevice, devices: Sequence[LocalDevice], installed: Sequence[str]) -> Finding:
    device = local.device
    name, runtime = f"{device.id.lstrip('/')} ({device.model or device.name})", runtime_for(device)
    if not (providers := providers_for(device, installed)):
        problem = f"no model runs on {name}, since this onnxruntime has no provider for it"
        if any(providers_for(other.device, installed) for other in devices if other.device.type == "gpu"):
            return ok(f"{problem}; a node has one onnxruntime, and this one is for another GPU")
        return warning(problem, f"Uninstall onnxruntime, install {runtime}, and restart the agent")
    try:
        # The last is the one that a replica must have. The others take too long to compile.
        await _run_model(local, devices, providers[-1])
    except TaskError as error:
        fix = f"Install {runtime} and a recent driver for the GPU, and restart the agent"
        return failure(f"no model runs on {name}: {error.message}", fix)
    return ok(f"a model ran on {name}, with {providers[-1]}")


async def _run_model(local: LocalDevice, devices: Sequence[LocalDevice], provider: str) -> None:
    """In a worker such as a replica has. Raises TaskError."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        path.write_bytes(convolution())
        load = Load(
            model="doctor",
            path=str(path),
            device=local.device,
            providers=(provider,),
            cache=folder,
            threads=1,
            pre=None,
            post=None,
        )
        worker = ReplicaWorker(device_variables([local], devices))
        try:
            await worker.load(load)
        finally:
            await worker.close()
