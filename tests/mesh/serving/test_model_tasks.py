"""The task kind `model`, on real agents."""

import base64
import json

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.support import models
from tests.support.harness import Site, wait_for
from tests.support.mesh import MqttService, frozen_replicas, hold_task, refusal, release, started

X = np.arange(8, dtype=np.float32).reshape(2, 4)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Only `b` has replicas. `words` and `halves` give back their input."""
    folder = tmp_path_factory.mktemp("model-tasks")
    paths = {"double": models.scaler(folder / "double.onnx", 2)}
    for name, element in {"words": TensorProto.STRING, "halves": TensorProto.BFLOAT16}.items():
        kind, copy = (element, ["n", "m"]), helper.make_node("Identity", ["In"], ["Out"])
        paths[name] = models.save(folder / f"{name}.onnx", [copy], {"In": kind}, {"Out": kind})
    with Site(folder) as site:
        site.add("a")
        site.add("b", "--label=serves=yes")
        site.ready()
        with site["a"].connect() as mesh:
            for name, path in paths.items():
                mesh.deploy(name, path, needs={"labels": {"serves": "yes"}})
        yield site


@pytest.fixture
def mesh(pair):
    with pair["a"].connect() as mesh:
        yield mesh


def double(x, **more):
    return {"model": "double", "inputs": {"x": x}} | more


def test_it_is_a_task_like_any_other(pair, mesh):
    task = mesh.submit(double(X, id="once"))
    task.accepted(30)
    result = task.result(30)
    assert (result.node, result.device, result.version, list(result.named)) == ("b", "b/cpu0", 1, ["y"])
    np.testing.assert_array_equal(result.outputs[0], 2 * X, strict=True)
    assert mesh.submit(double(X, id="once")).result(30).timings_ms == result.timings_ms
    assert refusal(mesh.submit(double(X + 1, id="once")).result, 30).code == "conflict"
    assert "(model double): succeeded\nIt ran on b/cpu0." in pair["a"].cli("explain", "once").stdout


def test_an_input_with_no_dtype_takes_the_model_s(mesh):
    raw = {"base64": base64.b64encode(X.tobytes()).decode(), "shape": [2, 4]}
    for x in (X.astype(int).tolist(), {"data": X.ravel().tolist(), "shape": [2, 4]}, raw, mesh.put(X)):
        np.testing.assert_array_equal(mesh.submit(double(x)).result(30).named["y"], 2 * X, strict=True)


@pytest.mark.parametrize("rows", [2, 200_000])
def test_bytes_with_no_dtype_are_counted_in_the_model_s(mesh, rows):
    x = np.ones((rows, 4), np.float32)
    result = mesh.submit(double({"data": x.tobytes(), "shape": x.shape})).result(30)
    np.testing.assert_array_equal(result.named["y"], 2 * x, strict=True)
    assert f"has shape [{x.size}]" in refusal(mesh.submit(double(x.tobytes())).result, 30).message


@pytest.mark.parametrize("rows", [2, 200_000])
def test_graphs_run_both_ways(mesh, rows):
    x = np.random.default_rng(0).random((rows, 4), np.float32)
    first = mesh.submit({"function": "echo", "args": [x]})
    second = mesh.submit(double({"ref": f"{first.id}/0"}))
    third = mesh.submit(double({"ref": f"{second.id}/0"}))
    last = mesh.submit({"function": "echo", "args": [{"ref": f"{third.id}/0"}]})
    np.testing.assert_array_equal(last.result(30).outputs[0], 4 * x, strict=True)
    np.testing.assert_array_equal(mesh.submit(double(x)).result(30).named["y"], 2 * x, strict=True)


@pytest.mark.parametrize("rows", [2, 1100])
@pytest.mark.parametrize("model", ["words", "halves"])
def test_strings_and_narrow_types_keep_their_dtype_through_a_graph(mesh, model, rows):
    row = np.array(["é" * 500, ""], object) if model == "words" else np.arange(500).astype(ml_dtypes.bfloat16)
    x = np.tile(row, (rows, 1))
    first = mesh.submit({"model": model, "inputs": {"In": x}})
    ref = {"ref": f"{first.id}/0"}
    (y,) = mesh.submit({"model": model, "inputs": {"In": ref}}).result(30).outputs
    assert (y.dtype, y.shape) == (x.dtype, x.shape) and (y == x).all()
    length = rows if model == "words" else x.nbytes  # a function gets lists, or bytes
    assert mesh.submit({"function": "size", "args": [ref]}).result(30).outputs == [length]


def test_a_file_s_input_names_keep_their_case(pair, tmp_path):
    path = tmp_path / "task.toml"
    path.write_text('Model = "words"\n[Inputs]\nIn = {DType = "string", Data = [["a", "b"]]}\n')
    assert 'output 0 (Out): string[1, 2] = [["a","b"]]' in pair["a"].cli("run", path).stdout
    result = json.loads(pair["a"].cli("run", path, "--json").stdout)
    assert result["version"] == 1
    assert result["outputs"] == [{"name": "Out", "dtype": "string", "shape": [1, 2], "data": ["a", "b"]}]


def test_a_large_output_reaches_an_mqtt_service(pair):
    with MqttService(pair.mqtt_port("a"), pair["a"].add_service("camera")) as service:
        x = {
            "base64": base64.b64encode(np.ones(280_000, np.float32).tobytes()).decode(),
            "shape": [70_000, 4],
        }
        (output,) = service.run(double(x, id="large"))["outputs"]
    assert output == {"name": "y", "dtype": "float32", "shape": [70_000, 4], "data": [2.0] * 280_000}


@pytest.mark.parametrize(
    ("task", "code", "words"),
    [
        ({"model": "duoble"}, "not_found", "did you mean 'double'"),
        ({"model": "double", "inputs": {"X": X}}, "invalid", "float32"),
        (double(X[:, :3]), "invalid", "float32"),
        (double(X, needs={"node": "a"}), "unplaceable", "not where the model was deployed"),
        (double(X, deadline_ms=0.001), "deadline_missed", ""),
        (double(np.zeros((1 << 20, 4), np.float32), timeout_s=1e-6), "timeout", "timeout_s"),
    ],
)
def test_a_failure_names_its_cause(mesh, task, code, words):
    error = refusal(mesh.submit(task).result, 30)
    assert error.code == code and words in error.message


def test_it_runs_while_batch_work_holds_every_cpu(pair, mesh, tmp_path):
    cpus = next(node["cpus"] for node in mesh.status()["nodes"] if node["name"] == "b")
    batch = mesh.submit(hold_task(tmp_path, "batch", needs={"node": "b", "cpus": cpus}))
    started(tmp_path, "batch")
    results = list(mesh.map([double(X + n, durable=bool(n % 2)) for n in range(200)], max_in_flight=200))
    assert [result.outputs[0][0, 0] for result in results] == [2 * n for n in range(200)]
    release(tmp_path, "batch")
    batch.result(30)


def test_cancelling_a_running_one_frees_its_place(pair, mesh):
    def running():
        return sum(device["running"] for node in mesh.status()["nodes"] for device in node["devices"])

    with frozen_replicas(pair["b"]):
        task = mesh.submit(double(X, durable=False))
        wait_for(running, "the task to start")
        assert task.cancel()
        wait_for(lambda: not running(), "its agent to let it go")
    assert refusal(task.result, 30).code == "cancelled"


def test_it_waits_for_a_replica_to_return_and_can_be_cancelled_meanwhile(pair, mesh):
    pair["b"].kill()
    wait_for(lambda: any(node["state"] != "ready" for node in mesh.status()["nodes"]), "b to be missed")
    waiting, unwanted = mesh.submit(double(X)), mesh.submit(double(X))
    waiting.accepted(30)
    assert unwanted.cancel()
    assert "waiting for a replica of double" in pair["a"].cli("tasks", "--json").stdout
    pair["b"].start()
    np.testing.assert_array_equal(waiting.result(60).named["y"], 2 * X)


def test_accepted_tasks_outlive_their_coordinator(pair, tmp_path):
    with pair["b"].connect() as mesh:
        gate = mesh.submit(hold_task(tmp_path, "gate", needs={"node": "b"}))
        tasks = [mesh.submit(double(X + n, after=[gate.id])) for n in range(150)]
        tasks[-1].accepted(30)
        release(tmp_path, "gate")
        tasks[0].result(30)
        pair["a"].kill()
        assert [task.result(60).named["y"][0, 0] for task in tasks] == [2 * n for n in range(150)]
