"""Strings as an OrtValue. onnxruntime makes none from an array, but does return one from a model."""

from typing import Any

import onnxruntime

from edgesched._spec.arrays import Array
from edgesched_agent.serving.tiny_models import constant_strings


def string_value(array: Array, options: Any) -> Any:
    """Loads and runs a model whose only output is this constant."""
    items = [item.encode() if isinstance(item, str) else item for item in array.reshape(-1).tolist()]
    model = constant_strings(items, array.shape)
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    return session.run_with_ort_values(["y"], {})[0]
