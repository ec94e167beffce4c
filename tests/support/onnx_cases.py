"""The onnx package's node conformance cases, and a run of them on plain onnxruntime."""

import ctypes
import importlib
import warnings
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnx.backend.test.case import node
from onnx.backend.test.loader import load_model_tests
from onnxruntime import OrtValue


class Case(NamedTuple):
    name: str
    model: onnx.ModelProto
    runs: list  # of inputs and expected outputs, each by name
    rtol: float
    atol: float

    @property
    def dtypes(self):
        return {array.dtype.name for run in self.runs for side in run for array in side.values()}


def tensor_cases(modules=None):
    """Those with only tensors in and out. To generate all takes long, so `modules` may name some."""
    with warnings.catch_warnings(action="ignore"):
        for module in modules or ():
            importlib.import_module(f"{node.__name__}.{module}")
        found = node._NodeTestCases if modules else load_model_tests(kind="node")
    cases = []
    for case in sorted(found, key=lambda case: case.name):
        sides = case.model.graph.input, case.model.graph.output
        if all(port.type.HasField("tensor_type") for side in sides for port in side):
            runs = [list(map(_by_name, sides, data)) for data in case.data_sets]
            cases.append(Case(case.name, case.model, runs, case.rtol, case.atol))
    return cases


def _by_name(ports, values):
    arrays = [numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else np.asarray(v) for v in values]
    return {port.name: array for port, array in zip(ports, arrays, strict=False)}


def check(case, infer):
    """Raises unless `infer` gives the expected outputs, by the tolerances of onnx's own runner."""
    for inputs, expected in case.runs:
        outputs = infer(inputs)
        for name, wanted in expected.items():
            got = outputs[name]
            assert got.shape == wanted.shape, f"{name} has shape {got.shape}, not {wanted.shape}"
            if wanted.dtype.kind in "OU":
                assert got.tolist() == wanted.tolist(), f"{name} differs"
                continue
            assert got.dtype == wanted.dtype, f"{name} has dtype {got.dtype}, not {wanted.dtype}"
            if "float" in wanted.dtype.name:
                rtol = max(case.rtol, 2**-6) if wanted.dtype.name == "bfloat16" else case.rtol
                np.testing.assert_allclose(got.astype(float), wanted.astype(float), rtol, case.atol)
            else:
                np.testing.assert_array_equal(got, wanted)


def passes_plainly(case):
    """With none of edgesched's code, and with OrtValues for the types that numpy lacks."""
    onnxruntime.set_default_logger_severity(4)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    try:
        session = onnxruntime.InferenceSession(
            case.model.SerializeToString(), options, ["CPUExecutionProvider"]
        )
        names = [output.name for output in session.get_outputs()]

        def infer(inputs):
            if "object" in case.dtypes or any(dtype.startswith("str") for dtype in case.dtypes):
                return dict(zip(names, session.run(names, inputs), strict=True))
            values = session.run_with_ort_values(names, {name: _value(a) for name, a in inputs.items()})
            return dict(zip(names, map(_array, values), strict=True))

        check(case, infer)
    except Exception:  # noqa: BLE001
        return False
    return True


def _value(array):
    proto = numpy_helper.from_array(array)
    value = OrtValue.ortvalue_from_shape_and_type(list(array.shape), proto.data_type)
    ctypes.memmove(value.data_ptr(), proto.raw_data, len(proto.raw_data))
    return value


def _array(value):
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return numpy_helper.to_array(helper.make_tensor("", value.element_type(), value.shape(), data, raw=True))


def check_deployed(mesh, case, folder, name):
    """As a new version of the model `name`."""
    path = folder / f"{case.name}.onnx"
    onnx.save(case.model, path)
    mesh.deploy(name, path, replicas=1)
    check(case, mesh.model(name).infer)
