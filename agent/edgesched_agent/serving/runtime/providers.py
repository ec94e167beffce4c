"""Opens a model with one execution provider, or says why that provider does not run it."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

import onnxruntime

from edgesched._errors import TaskError
from edgesched_agent.serving.messages import Load
from edgesched_agent.serving.runtime.failures import cleaned

_CPU = "CPUExecutionProvider"
_HELPERS = {"TensorRT": "CUDA", "MIGraphX": "ROCm"}  # each runs, on the same card, what the other cannot
_ERROR, FATAL = 3, 4  # levels of onnxruntime's log
_LOGGED = re.compile(r"\[E:onnxruntime:[^\]]*\] (.*)")


def open_with(provider: str, load: Load, options: Any) -> Any:
    """A session. Raises TaskError if onnxruntime leaves it all to the CPU, or what onnxruntime raises."""
    if provider == "CPU":
        return _open(load.path, options, [_CPU])
    if _long_name(provider) not in onnxruntime.get_available_providers():
        cause = "another onnxruntime package has overwritten its own; `edgesched doctor` tells which"
        raise TaskError("unplaceable", f"{provider} is not available: {cause}")
    names = [provider, *(name for name in load.providers if name == _HELPERS.get(provider))]
    if "CUDA" in names and hasattr(onnxruntime, "preload_dlls"):
        with contextlib.redirect_stdout(None):  # what it cannot find is named below, if it is needed
            onnxruntime.preload_dlls()  # CUDA and cuDNN, where pip installed them
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    chosen = [(_long_name(name), _options(name, load)) for name in names]
    with _logged_errors() as errors:
        session = _open(load.path, options, [*chosen, _CPU])
    if session.get_providers()[0] != _long_name(provider):
        cause = cleaned(errors[0]) if errors else "its libraries or its driver may be missing"
        raise TaskError("unplaceable", f"{provider} does not start: {cause}")
    if hasattr(session, "get_provider_graph_assignment_info"):  # from onnxruntime 1.24
        used = {part.ep_name for part in session.get_provider_graph_assignment_info()}
        if used and _long_name(provider) not in used:
            raise TaskError("unplaceable", f"{provider} runs none of the model's operators")
    return session


def _long_name(provider: str) -> str:
    return {"TensorRT": "Tensorrt", "ROCm": "ROCM"}.get(provider, provider) + "ExecutionProvider"


def _options(provider: str, load: Load) -> dict[str, str]:
    """Each computes at the model's own precision, so that replicas on unlike devices agree."""
    if provider == "OpenVINO":
        threads = {"num_of_threads": str(load.threads)} if load.device.type == "cpu" else {}
        return {"device_type": load.device.type.upper(), "precision": "FP32", **threads}
    options = {"device_id": "0"}
    if provider == "CUDA":
        options["use_tf32"] = "0"
    if provider == "TensorRT":
        # It knows an engine by the names in the graph, not by the weights, so no other model may share this.
        options |= {"trt_engine_cache_enable": "True", "trt_engine_cache_path": load.cache}
        options |= {"trt_timing_cache_enable": "True", "trt_timing_cache_path": load.cache}
    return options


def _open(path: str, options: Any, providers: list[Any]) -> Any:
    session = onnxruntime.InferenceSession(path, options, providers, enable_fallback=False)
    session.disable_fallback()  # or a run that fails would move it to the CPU, unreported
    return session


@contextlib.contextmanager
def _logged_errors() -> Iterator[list[str]]:
    """When a provider does not start, onnxruntime raises nothing: the cause is only in its log."""
    errors: list[str] = []
    with os.fdopen(os.memfd_create("log"), "rb") as log, os.fdopen(os.dup(2), "wb") as stderr:
        os.dup2(log.fileno(), 2)
        onnxruntime.set_default_logger_severity(_ERROR)
        try:
            yield errors
        finally:
            onnxruntime.set_default_logger_severity(FATAL)
            os.dup2(stderr.fileno(), 2)
            log.seek(0)
            errors += _LOGGED.findall(log.read().decode(errors="replace"))
