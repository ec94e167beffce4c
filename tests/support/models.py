"""Small ONNX models for tests and benchmarks."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def save(path, nodes, inputs, outputs, weights=(), **options):
    """`inputs` and `outputs` map a name to an element type and a shape."""
    ports = [
        [helper.make_tensor_value_info(name, *kind) for name, kind in side.items()]
        for side in (inputs, outputs)
    ]
    initializers = [numpy_helper.from_array(array, name) for name, array in dict(weights).items()]
    graph = helper.make_graph(nodes, "test", *ports, initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, **options)
    return path


def scaler(path, factor, width=4, **options):
    """y = factor * x, for float32[n, width]."""
    kind = (TensorProto.FLOAT, ["n", width])
    weights = {"factor": np.full(width, factor, np.float32)}
    return save(
        path, [helper.make_node("Mul", ["x", "factor"], ["y"])], {"x": kind}, {"y": kind}, weights, **options
    )


def heavy(path, layers, width=512):
    """y = x, for float32[n, width], by way of that many matrix products."""
    names = ["x", *(f"h{layer}" for layer in range(1, layers)), "y"]
    nodes = [helper.make_node("MatMul", [names[i], "eye"], [names[i + 1]]) for i in range(layers)]
    kind = (TensorProto.FLOAT, ["n", width])
    return save(path, nodes, {"x": kind}, {"y": kind}, {"eye": np.eye(width, dtype=np.float32)})


def detector(path, rows="found", width=4):
    """y has a row for each positive element of x, and calls that dimension `rows`."""
    nodes = [
        helper.make_node("Greater", ["x", "zero"], ["is_found"]),
        helper.make_node("Reshape", ["is_found", "flat"], ["mask"]),
        helper.make_node("Compress", ["x", "mask"], ["y"]),
    ]
    ports = {"x": (TensorProto.FLOAT, ["n", width])}, {"y": (TensorProto.FLOAT, [rows])}
    return save(path, nodes, *ports, {"zero": np.zeros((), np.float32), "flat": np.array([-1])})
