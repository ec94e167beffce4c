"""One model in onnxruntime, run on arrays of every dtype."""

import ctypes
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnxruntime import OrtValue

from edgesched._errors import TaskError
from edgesched._spec import limits
from edgesched._spec.arrays import NARROW, Array, from_tensor, to_tensor
from edgesched._spec.dtypes import tensor_bytes
from edgesched._spec.models import Port, Tensor
from edgesched._text import quoted
from edgesched_agent.serving.messages import Load
from edgesched_agent.serving.runtime.batches import Batcher
from edgesched_agent.serving.runtime.failures import onnxruntime_error
from edgesched_agent.serving.runtime.graph import read_graph
from edgesched_agent.serving.runtime.ports import Ports
from edgesched_agent.serving.runtime.providers import FATAL, open_with
from edgesched_agent.serving.runtime.string_values import string_value

# TensorProto.DataType in onnx.proto.
_ELEMENT_TYPES = {
    "bfloat16": 16,
    "float8_e4m3fn": 17,
    "float8_e4m3fnuz": 18,
    "float8_e5m2": 19,
    "float8_e5m2fnuz": 20,
    "uint4": 21,
    "int4": 22,
    "float4_e2m1fn": 23,
    "float8_e8m0fnu": 24,
    "uint2": 25,
    "int2": 26,
}


class Session:
    def __init__(self, load: Load, provider: str) -> None:
        """Raises TaskError."""
        self._path, self.provider = Path(load.path), provider
        onnxruntime.set_default_logger_severity(FATAL)  # errors reach the caller
        try:
            graph = read_graph(self._path)
            self._session = open_with(provider, load, _options(load.threads, graph.is_ort_format))
        except TaskError:
            raise
        except Exception as error:
            what = "onnxruntime cannot load the model" + f" with {provider}" * (provider != "CPU")
            raise onnxruntime_error(error, what, self._path) from error
        self.ports = Ports(self._session, graph.ranked)
        self.batcher = Batcher(self.ports, graph.quantizes_dynamically) if load.batch else None
        self._odd_inputs = [p for p in self.ports.inputs.values() if p.dtype in NARROW or p.dtype == "string"]
        self._narrow_outputs = {port.name for port in self.ports.outputs.values() if port.dtype in NARROW}

    def run(self, feed: dict[str, Any], names: list[str], options: Any = None) -> dict[str, Any]:
        """Raises TaskError."""
        try:
            run = self._run_for_numpy if self._narrow_outputs.isdisjoint(names) else self._run_for_narrow
            outputs = run(feed, names, options)
        except TaskError:
            raise
        except UnicodeDecodeError:
            raise TaskError("invalid", "onnxruntime cannot return a string that is not UTF-8") from None
        except Exception as error:
            raise onnxruntime_error(error, "the model failed on these inputs", self._path) from error
        if self.batcher:
            self.batcher.check(feed, outputs)
        return outputs

    def _run_for_numpy(self, feed: dict[str, Any], names: list[str], options: Any) -> dict[str, Any]:
        if self._odd_inputs:
            feed = feed | {
                port.name: (_strings if port.dtype == "string" else _narrow)(port.name, feed[port.name])
                for port in self._odd_inputs
                if port.name in feed
            }
        return dict(zip(names, self._session.run(names, feed, options), strict=True))

    def _run_for_narrow(self, feed: dict[str, Any], names: list[str], options: Any) -> dict[str, Any]:
        """Only this call returns what numpy has no dtype for, and it handles nothing but tensors."""
        ports = self.ports.outputs
        values = {name: _ort_value(self.ports.inputs[name], value) for name, value in feed.items()}
        others = [name for name in names if ports[name].dtype in ("sequence", "json")]
        outputs = self._run_for_numpy(feed, others, options) if others else {}
        tensors = [name for name in names if name not in others]
        for name, value in zip(
            tensors, self._session.run_with_ort_values(tensors, values, options), strict=True
        ):
            if not value.has_value():
                outputs[name] = None
            elif name in self._narrow_outputs:
                dtype, shape = ports[name].dtype, tuple(value.shape())
                data = ctypes.string_at(value.data_ptr(), tensor_bytes(dtype, shape) or 0)
                outputs[name] = from_tensor(Tensor(name, dtype, shape, data))
            else:
                outputs[name] = value.numpy().copy()
        return {name: outputs[name] for name in names}


def _options(threads: int, is_ort_format: bool) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = FATAL
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.enable_mem_pattern = False  # it keeps a plan for every shape that it has ever seen
    # Threads spin between operators, where waking them can take longer than the work, but not between runs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.load_model_format", "ORT" if is_ort_format else "ONNX")
    return options


def _ort_value(port: Port, value: Any) -> Any:
    if port.dtype in ("sequence", "json"):
        raise TaskError(
            "invalid",
            f"onnxruntime cannot return bfloat16 or a narrower type if an input, here {quoted(port.name)}, "
            "is a sequence or a map; ask for other outputs, or cast them to float32 in the model",
        )
    if port.dtype == "string":
        return string_value(value, _options(1, is_ort_format=False))
    return _narrow(port.name, value) if port.dtype in NARROW else OrtValue.ortvalue_from_numpy(value)


def _narrow(name: str, array: Array) -> Any:
    tensor = to_tensor(name, array)
    value = OrtValue.ortvalue_from_shape_and_type(list(tensor.shape), _ELEMENT_TYPES[tensor.dtype])
    if tensor.data:
        ctypes.memmove(value.data_ptr(), tensor.data, len(tensor.data))
    return value


def _strings(name: str, array: Array) -> Array:
    """onnxruntime would take the repr of a bytes object, so bytes go in an array of fixed width."""
    items = array.reshape(-1).tolist()
    if bytes not in map(type, items):
        return array
    items = [item.encode() if isinstance(item, str) else item for item in items]
    width = max(map(len, items))
    if all(len(item) == width for item in items):
        return np.frombuffer(b"".join(items), f"V{width}").reshape(array.shape)
    if any(0 in item for item in items) or width * len(items) > limits.INFERENCE_BYTES:
        raise TaskError(
            "invalid", f"onnxruntime takes the strings of {quoted(name)} only as UTF-8, or all of one length"
        )
    return np.array(items, f"S{width + 1}").reshape(array.shape)  # it reads each up to a zero byte
