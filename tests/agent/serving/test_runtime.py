"""A replica's worker. Most tests call its code in this process, which is much quicker."""

import re

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import psutil
import pytest
from onnx import TensorProto, helper
from onnx.helper import make_node

from edgesched import TaskError
from edgesched._spec import limits
from edgesched._spec.models import Port
from edgesched_agent.serving.messages import Loaded, Run, Warming
from edgesched_agent.serving.runtime import warm_up
from edgesched_agent.serving.runtime.answers import Answerer
from edgesched_agent.serving.runtime.raw import RawCodec
from edgesched_agent.serving.runtime.session import Session
from tests.support import models
from tests.support.replica_worker import Worker, load_of, values_of, work_of

FLOAT, INT64, STRING = TensorProto.FLOAT, TensorProto.INT64, TensorProto.STRING
ROWS = (FLOAT, ["n", 4])
X = np.array([[1, 2, 3, 4]], np.float32)
FUNCTIONS = "tests.support.user_code.raw_functions"


class Local:
    def __init__(self, path, **fields):
        load = load_of(path, **fields)
        self.session = Session(load, "CPU")
        self.signature = self.session.ports.signature
        self.answer = Answerer(self.session, RawCodec(load)).answer

    infer = Worker.infer

    def batch(self, *inputs):
        return self.answer(Run(tuple(map(work_of, inputs)), is_batch=True))

    def refusal(self, inputs, outputs=()):
        with pytest.raises(TaskError) as caught:
            self.infer(inputs, outputs)
        return str(caught.value)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def identity(path, dtype, shape=None, **fields):
    kind = (dtype, shape)
    return Local(models.save(path, [make_node("Identity", ["x"], ["y"])], {"x": kind}, {"y": kind}), **fields)


def typed(path, nodes, inputs, outputs):
    """With ports of any type, and the operators of ai.onnx.ml."""
    ports = [[helper.make_value_info(*port) for port in side.items()] for side in (inputs, outputs)]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("ai.onnx.ml", 3)]
    onnx.save(
        helper.make_model(helper.make_graph(nodes, "g", *ports), opset_imports=opsets, ir_version=10), path
    )
    return Local(path)


def filler(path):
    """Zeros, 2**29 times as many as its input."""
    nodes = [make_node("Mul", ["x", "k"], ["size"]), make_node("ConstantOfShape", ["size"], ["y"])]
    return models.save(path, nodes, {"x": (INT64, [1])}, {"y": (FLOAT, ["n"])}, {"k": np.array([2**29])})


def test_a_worker_outlives_bad_requests_quietly_and_does_not_grow(path, capfd):
    nodes = [make_node("Gather", ["table", "i"], ["y"]), make_node("Cast", ["y"], ["z"], to=16)]
    outputs = {"y": (FLOAT, ["n", 256]), "z": (16, ["n", 256])}
    options = {"save_as_external_data": True, "location": "weights.bin"}
    models.save(path, nodes, {"i": (INT64, ["n"])}, outputs, {"table": np.eye(256, dtype="f")}, **options)
    with Worker(path, threads=2) as worker:
        assert (worker.first, worker.loaded.provider) == (Warming("CPU"), "CPU") and worker.loaded.run_ms > 0
        sizes = []
        for turn in range(60):
            with pytest.raises(TaskError, match=r"invalid: .*out of data bounds, idx=999"):
                worker.infer({"i": [999]})
            assert worker.infer({"i": np.full(400 - turn, 7)})["z"][-1, 7] == 1
            sizes.append(psutil.Process(worker.process.pid).memory_info().rss)
        assert sizes[-1] - sizes[20] < 4 * limits.MIB  # those answers come to 20 MiB
    assert capfd.readouterr() == ("", "")


def test_a_worker_says_why_it_cannot_load(path):
    with Worker(models.scaler(path, 2), warm_up=False) as worker:
        assert isinstance(worker.first, Loaded) and worker.first.run_ms is None
    with Worker(path, pre="no_such_module:f") as worker:
        assert worker.first.failure.code == "build_failed"
        assert "No module named 'no_such_module'" in worker.first.failure.message


@pytest.mark.parametrize("damage", ["empty", "cut", "text", "weights", "operator"])
def test_a_corrupt_model_is_refused_without_a_path(path, damage):
    models.scaler(path, 2, 512, save_as_external_data=True, location="weights.bin")
    whole = path.read_bytes()
    damaged = {"empty": b"", "cut": whole[:50], "text": b"<html>", "operator": whole.replace(b"Mul", b"Mux")}
    path.write_bytes(damaged.get(damage, whole))
    if damage == "weights":
        (path.parent / "weights.bin").write_bytes(b"short")
    with pytest.raises(TaskError, match=r"invalid: onnxruntime cannot load the model: \w") as caught:
        Local(path)
    assert "/" not in caught.value.message


def test_the_ort_format(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path.with_suffix(".ort"))
    onnxruntime.InferenceSession(models.scaler(path, 2), options, ["CPUExecutionProvider"])
    path.with_suffix(".ort").replace(path)
    assert Local(path).infer({"x": X})["y"].tolist() == [[2, 4, 6, 8]]


def test_a_wrong_request_is_told_what_the_model_expects(path):
    model = Local(models.scaler(path, 2))
    for inputs, cause in [
        ({"z": X}, "there is no input 'z'"),
        ({}, "input 'x' is missing"),
        ({"x": None}, "input 'x' is missing"),
        ({"x": X.astype(float)}, "input 'x' has dtype float64"),
        ({"x": X[0]}, "input 'x' has shape [4]"),
        ({"x": [[1, 2, 3]]}, "input 'x' has shape [1, 3]"),
        ({"x": [[1, 2, 3, 4], [1]]}, "input 'x' has rows of different lengths"),
        ({"x": [[1, 2, 3, 1e60]]}, "input 'x': element 3 is 1e+60, which does not fit float32"),
    ]:
        assert model.refusal(inputs) == f"invalid: {cause}; the model expects x: float32[n, 4]"
    assert model.refusal({"x": X}, ("z",)).endswith("no output 'z'; the model gives y: float32[n, 4]")


def test_lists_are_converted_where_nothing_is_lost(path):
    for dtype, good, bad in [
        (TensorProto.UINT8, [[255, 2.0]], [[256], [-1], [0.5], ["1"], [None], {"a": 1}]),
        (INT64, 2**63 - 1, [2**63]),
        (TensorProto.BOOL, [True, 0], [[2]]),
        (TensorProto.BFLOAT16, [0.5, float("inf")], [[1e39]]),
        (STRING, ["é\0", ""], [[1]]),
    ]:
        model = identity(path, dtype)
        assert model.infer({"x": good})["y"].tolist() == good
        assert all(model.refusal({"x": value}).startswith("invalid: input 'x'") for value in bad)


def test_ranks_scalars_and_empty_tensors(path):
    model = identity(path, FLOAT)
    assert model.signature.inputs == (Port("x", "float32", None),)
    for shape in [(), (0, 2), (1, 2, 3)]:
        assert model.infer({"x": np.ones(shape, "f")})["y"].shape == shape
    model = identity(path, FLOAT, [])
    assert model.signature.inputs == (Port("x", "float32", ()),)
    assert "has shape [2]" in model.refusal({"x": [1, 2]})
    assert identity(path, 16).infer({"x": np.ones((0, 2), ml_dtypes.bfloat16)})["y"].shape == (0, 2)


def test_strings_that_are_not_utf8_go_in_unchanged(path):
    kinds = {"a": (STRING, ["n"]), "b": (STRING, ["n"])}
    model = Local(models.save(path, [make_node("Equal", ["a", "b"], ["y"])], kinds, {"y": (9, ["n"])}))
    outputs = model.infer({"a": [b"\xff\0a", b"\xff\0b", b"abc"], "b": [b"\xff\0a", b"\xff\0c", b"abc"]})
    assert outputs["y"].tolist() == [True, False, True]
    assert model.infer({"a": [b"\xff", b"ab"], "b": ["b'\\xff'", "ab"]})["y"].tolist() == [False, True]
    assert "not UTF-8" in identity(path, STRING).refusal({"x": [b"\xff"]})


def test_strings_go_in_beside_a_bfloat16_output(path):
    nodes = [
        make_node("Equal", ["a", "b"], ["same"]),
        make_node("Cast", ["same"], ["y"], to=16),
        make_node("Identity", ["a"], ["z"]),
    ]
    kind = (STRING, None)
    model = Local(models.save(path, nodes, {"a": kind, "b": kind}, {"y": (16, None), "z": kind}))
    texts = [["é" * 200, ""], ["a\0b", "c"]]
    outputs = model.infer({"a": texts, "b": "c"})
    assert outputs["y"].dtype == ml_dtypes.bfloat16
    assert (outputs["y"].tolist(), outputs["z"].tolist()) == ([[0, 0], [0, 1]], texts)
    outputs = model.infer({"a": [b"\xff\0a", b"\xff"], "b": [b"\xff\0b", b"\xff"]}, ("y",))
    assert outputs["y"].tolist() == [0, 1]
    assert model.infer({"a": np.empty((0, 2), object), "b": "c"})["y"].shape == (0, 2)


def test_a_sequence_beside_a_bfloat16_output_is_refused_with_the_cause(path):
    nodes = [make_node("SequenceLength", ["x"], ["n"]), make_node("Cast", ["n"], ["y"], to=16)]
    tensor = helper.make_tensor_type_proto
    inputs = {"x": helper.make_sequence_type_proto(tensor(FLOAT, None))}
    model = typed(path, nodes, inputs, {"y": tensor(16, []), "n": tensor(INT64, [])})
    assert "here 'x', is a sequence or a map" in model.refusal({"x": [X]})
    assert model.infer({"x": [X]}, ("n",)) == {"n": 1}


def test_defaults_chosen_outputs_and_no_inputs(path):
    nodes = [make_node("Neg", ["k"], ["y"]), make_node("Abs", ["k"], ["z"])]
    kind = (FLOAT, [1])
    model = Local(models.save(path, nodes, {"k": kind}, {"y": kind, "z": kind}, {"k": np.ones(1, "f")}))
    assert model.signature.inputs == (Port("k", "float32", (1,), optional=True),)
    assert model.infer({}) == {"y": [-1], "z": [1]}
    assert model.infer({"k": [-3]}, ("z",)) == {"z": [3]}


def test_sequences_maps_and_optionals(path):
    floats = helper.make_tensor_type_proto(FLOAT, None)
    copy = [make_node("Identity", ["x"], ["y"])]
    kind = helper.make_sequence_type_proto(floats)
    model = typed(path, copy, {"x": kind}, {"y": kind})
    for value in ([X[0, :1], X], [[1], X.tolist()]):
        assert [item.tolist() for item in model.infer({"x": value})["y"]] == [[1], X.tolist()]
    assert model.infer({"x": []}) == {"y": []}

    kind = helper.make_optional_type_proto(floats)
    model = typed(path, copy, {"x": kind}, {"y": kind})
    assert [model.infer(inputs)["y"] for inputs in ({}, {"x": None}, {"x": 2})] == [None, None, 2]

    kind = helper.make_map_type_proto(INT64, helper.make_tensor_type_proto(FLOAT, []))
    nodes = [make_node("DictVectorizer", ["x"], ["y"], domain="ai.onnx.ml", int64_vocabulary=[7, 8])]
    assert typed(path, nodes, {"x": kind}, {"y": floats}).infer({"x": {8: 2}})["y"].tolist() == [[0, 2]]

    nodes = [make_node("ZipMap", ["x"], ["y"], domain="ai.onnx.ml", classlabels_int64s=[7, 8])]
    model = typed(path, nodes, {"x": floats}, {"y": helper.make_sequence_type_proto(kind)})
    assert model.signature.outputs[0].dtype == "json"
    assert model.infer({"x": [[0, 1]]}) == {"y": [{"7": 0, "8": 1}]}


def test_an_answer_over_the_limit_is_too_large(path, monkeypatch):
    monkeypatch.setattr(limits, "INFERENCE_BYTES", 20)
    model = Local(models.scaler(path, 2))
    assert model.refusal({"x": X.repeat(2, 0)}) == "too_large: the answer has 32 B, and the limit is 20 B"
    assert model.refusal(X.tobytes()).startswith("too_large")
    assert Local(filler(path)).refusal({"x": [2**28]}).startswith("too_large")


def test_the_warm_up_gives_up_on_what_takes_too_much(path, monkeypatch):
    assert warm_up.warm_up(Local(filler(path)).session).code == "too_large"
    assert warm_up.warm_up(identity(path, FLOAT, [2**20, 2**20]).session) is None
    flag = helper.make_tensor_value_info("flag", TensorProto.BOOL, [])
    count, copy = helper.make_tensor_value_info("i", INT64, []), make_node("Identity", ["flag"], ["on"])
    on, out = (helper.make_tensor_value_info(name, TensorProto.BOOL, []) for name in ("on", "out"))
    carried = helper.make_tensor_value_info("in", TensorProto.BOOL, [])
    body = helper.make_graph(
        [copy, make_node("Not", ["in"], ["out"])], "b", [count, flag, carried], [on, out]
    )
    loop = make_node("Loop", ["", "x", "x"], ["y"], body=body)
    monkeypatch.setattr(warm_up, "_LIMIT_S", 0.1)
    endless = Local(models.save(path, [loop], {"x": (9, [])}, {"y": (9, [])}))
    assert "terminate" in warm_up.warm_up(endless.session).message
    assert endless.infer({"x": False}) == {"y": False}


def test_pre_and_post(path):
    models.scaler(path, 2)
    model = Local(path, pre=f"{FUNCTIONS}:numbers", post=f"{FUNCTIONS}:total", batch=True)
    assert model.infer(b"1 2 3 4") == b'{"total":20.0}'
    assert model.infer({"x": X})["y"].tolist() == [[2, 4, 6, 8]]
    assert model.refusal(b"one").startswith("raised: pre raised ValueError")
    assert "what pre returned does not fit: input 'x' has shape [1, 2]" in model.refusal(b"1 2")
    ran = model.batch(b"1 1 1 1", b"one", {"x": X}, b"2 2 2 2")
    assert ran.was_joined and [done.raw for done in ran.results] == [
        b'{"total":8.0}',
        None,
        None,
        b'{"total":16.0}',
    ]
    assert Local(path, post=f"{FUNCTIONS}:label").infer(X.tobytes()) == "größer".encode()
    assert "post must return" in Local(path, post=f"{FUNCTIONS}:unsendable").refusal(X.tobytes())


def test_raw_bytes_without_functions(path):
    model = Local(models.scaler(path, 2))
    assert model.infer(np.array([0.1, np.nan, 1, 2], "f").tobytes()) == b'{"y":[[0.2,"NaN",2.0,4.0]]}'
    assert all("--pre" in model.refusal(raw) for raw in (b"", bytes(17)))
    assert identity(path, STRING, ["n"]).infer("é".encode()) == '{"y":["é"]}'.encode()
    assert identity(path, TensorProto.UINT8, ["n", "m"]).infer(b"\1\2") == b'{"y":[[1,2]]}'
    assert "--pre" in identity(path, TensorProto.UINT8, ["n", "h", "w"]).refusal(bytes(4))


def test_a_batch_is_split_by_rows_and_a_bad_work_fails_alone(path):
    nodes = [make_node("Gather", ["table", "i"], ["y"])]
    kinds = {"i": (INT64, ["n", "m"])}, {"y": (INT64, ["n", "m"])}
    model = Local(models.save(path, nodes, *kinds, {"table": np.arange(4) * 10}), batch=True)
    for middle, answer, is_joined in [([1], None, True), ([[9]], None, False), ([[1, 1]], [[10, 10]], False)]:
        ran = model.batch({"i": [[1], [2]]}, {"i": middle}, {"i": [[3]]})
        answers = [None if done.failure else values_of(done)["y"].tolist() for done in ran.results]
        assert (answers, ran.was_joined) == ([[[10], [20]], answer, [[30]]], is_joined)


def test_a_worker_joins_nothing_for_a_model_deployed_without_batch(path):
    model = Local(models.save(path, [make_node("Softmax", ["x"], ["y"], axis=0)], {"x": ROWS}, {"y": ROWS}))
    ran = model.batch({"x": X}, {"x": -X})
    assert [values_of(done)["y"].tolist() for done in ran.results] == [[[1, 1, 1, 1]]] * 2


@pytest.mark.parametrize(
    ("x", "z", "cause"),
    [
        ([1, 4], [4, 1], "input x: float32[1, 4] has no name"),
        ([None, 4], [4, 1], "input x: float32[?, 4] has no name"),
        (None, [4, 1], "input x: float32 has no name"),
        (["n", 4], [4, "n"], "input z: float32[4, n] does not share the first dimension of input x"),
        (["n", "k"], ["m", 4], "input z: float32[m, 4] does not share"),
        (["n", "n"], ["n", 4], "input x: float32[n, n] has the dimension 'n' twice"),
    ],
)
def test_batching_needs_one_named_first_dimension_on_the_inputs(path, x, z, cause):
    inputs = {"x": (FLOAT, x), "z": (FLOAT, z)}
    models.save(path, [make_node("MatMul", ["x", "z"], ["y"])], inputs, {"y": (FLOAT, None)})
    with pytest.raises(TaskError, match=f"invalid: the model cannot be batched: .*{re.escape(cause)}"):
        Local(path, batch=True)


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ([make_node("ReduceSum", ["x"], ["y"])], "output y: float32[1, 1] does not share"),
        ([make_node("Transpose", ["x"], ["y"])], "output y: float32[4, n] does not share"),
        ([make_node("Gemm", ["x", "x"], ["y"], transB=1)], "output y: float32[n, n] has the dimension"),
        (
            [
                make_node("DynamicQuantizeLinear", ["x"], ["q", "scale", "zero"]),
                make_node("DequantizeLinear", ["q", "scale", "zero"], ["y"]),
            ],
            "it quantizes dynamically",
        ),
    ],
)
def test_batching_is_refused_where_the_graph_shows_that_rows_mix(path, nodes, cause):
    models.save(path, nodes, {"x": ROWS}, {"y": (FLOAT, None)})
    with pytest.raises(TaskError, match=re.escape(cause)):
        Local(path, batch=True)


@pytest.mark.parametrize("seen_singly", [False, True])
def test_a_run_with_the_wrong_number_of_rows_ends_batching(path, seen_singly):
    model = Local(models.detector(path, "n"), batch=True)
    none, one, two = ({"x": [row]} for row in ([0, 0, 0, 0], [7, 0, 0, 0], [8, 9, 0, 0]))
    assert model.batch(one, one).was_joined
    if seen_singly:
        model.infer(two)
    else:
        assert [values_of(done)["y"].tolist() for done in model.batch(two, one).results] == [[8, 9], [7]]
    ran = model.batch(none, two)  # whose rows add up
    assert [values_of(done)["y"].tolist() for done in ran.results] == [[], [8, 9]]
    assert "gave output 'y' the shape" in ran.unbatchable


def test_an_optional_input_applies_only_to_the_request_that_gives_it(path):
    inputs = {"x": ROWS, "k": (FLOAT, [None, 1])}
    nodes = [make_node("Add", ["x", "k"], ["y"])]
    model = Local(models.save(path, nodes, inputs, {"y": ROWS}, {"k": np.zeros((1, 1), "f")}), batch=True)
    assert model.batch({"x": X}, {"x": X}).was_joined
    ran = model.batch({"x": X, "k": [[10]]}, {"x": X})
    assert [values_of(done)["y"][0, 0] for done in ran.results] == [11, 1]


def test_a_post_that_changes_the_outputs_in_place_changes_no_later_answer(path):
    nodes = [make_node("Identity", ["x"], ["y"]), make_node("Neg", ["k"], ["folded"])]
    outputs = {"y": ROWS, "k": (FLOAT, [64]), "folded": (FLOAT, [64])}
    models.save(path, nodes, {"x": ROWS}, outputs, {"k": np.ones(64, "f")})
    model = Local(path, post=f"{FUNCTIONS}:doubled_in_place")
    assert [model.infer(X.tobytes()) for _ in range(3)] == [b"[2.0,2.0,-2.0]"] * 3
