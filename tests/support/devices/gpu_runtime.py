"""A stand-in for onnxruntime's GPU packages. The real one computes, on the CPU, under a provider's name.

runtime = GpuRuntime(tmp_path / "runtime", "Tensorrt", "CUDA")
runtime.behave(Tensorrt="lacks_library")    # for sessions opened from now on
site.add("a", environment=runtime.environment)
runtime.sessions()                          # what each was asked for, and the variables that it saw

It fails as onnxruntime-gpu and onnxruntime-openvino do on a box with no card.
"""

import json
import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

_SUFFIX = "ExecutionProvider"
_LOG = (
    "\x1b[1;31m2026-01-01 00:00:00.0 [E:onnxruntime:Default, provider_bridge_ort.cc:2436 operator()] "
    "/src/provider_bridge_ort.cc:2059 onnxruntime::Provider& onnxruntime::ProviderLibrary::Get() "
    "[ONNXRuntimeError] : 1 : FAIL : Failed to load library /venv/libonnxruntime_providers_cuda.so "
    "with error: libcublasLt.so.13: cannot open shared object file: No such file or directory\n\x1b[m\n"
)
_OLD_DRIVER = (
    "[ONNXRuntimeError] : 1 : FAIL : provider_options_utils.h:187 Parse Failed to parse provider option "
    '"device_id": CUDA failure 35: CUDA driver version is insufficient for CUDA runtime version ; GPU=-1 ; '
    "hostname=a ; file=/src/cuda_execution_provider_info.cc ; line=73 ; expr=cudaGetDeviceCount(&num_devices)"
)


class GpuRuntime:
    def __init__(self, folder, *providers):
        self.folder, self._providers = folder, providers
        (folder / "onnxruntime/capi").mkdir(parents=True)
        for name in providers:
            (folder / f"onnxruntime/capi/libonnxruntime_providers_{name.lower()}.so").touch()
        start = f"import runpy\nrunpy.run_path({__file__!r})['install']({str(folder)!r})\n"
        (folder / "onnxruntime/__init__.py").write_text(start)
        (folder / "sessions").touch()
        self.environment = {"PYTHONPATH": str(folder)}
        self.behave()

    def behave(self, **faults):
        """Each is lacks_library, overwritten, old_driver, takes_no_operator, fails_to_run or crashes."""
        (self.folder / "faults").write_text(json.dumps(dict.fromkeys(self._providers) | faults))

    def sessions(self):
        return [json.loads(line) for line in (self.folder / "sessions").read_text().splitlines()]


def install(folder):
    """Runs in place of `import onnxruntime`."""
    sys.path.remove(folder)
    del sys.modules["onnxruntime"]
    import onnxruntime

    faults = json.loads(Path(folder, "faults").read_text())

    class Session(onnxruntime.InferenceSession):
        def __init__(self, model, options, providers, **more):
            super().__init__(model, options, [f"CPU{_SUFFIX}"], **more)
            asked = {name.removesuffix(_SUFFIX): options for name, options in providers[:-1]}
            first = next(iter(asked), "CPU")
            self.fault = faults.get(first)
            self.first = ("CPU" if self.fault == "lacks_library" else first) + _SUFFIX
            if self.fault == "old_driver":
                raise RuntimeError(_OLD_DRIVER)
            if self.fault == "lacks_library":
                os.write(2, _LOG.encode())
            names = (
                "CUDA_VISIBLE_DEVICES",
                "ROCR_VISIBLE_DEVICES",
                "ZE_AFFINITY_MASK",
                "NVIDIA_TF32_OVERRIDE",
            )
            with Path(folder, "sessions").open("a") as file:
                print(json.dumps(asked | {name: os.environ.get(name) for name in names}), file=file)

        def get_providers(self):
            return [self.first]

        def get_provider_graph_assignment_info(self):
            is_idle = self.fault == "takes_no_operator"
            return [SimpleNamespace(ep_name=f"CPU{_SUFFIX}" if is_idle else self.first)]

        def run(self, *args):
            if self.fault == "fails_to_run":
                raise RuntimeError("cuDNN is not available")
            if self.fault == "crashes":
                os.kill(os.getpid(), signal.SIGKILL)
            return super().run(*args)

    available = [name + _SUFFIX for name, fault in faults.items() if fault != "overwritten"]
    onnxruntime.InferenceSession = Session
    onnxruntime.get_available_providers = lambda: [*available, f"Azure{_SUFFIX}", f"CPU{_SUFFIX}"]
