import asyncio
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import edgesched
from tests.support import models
from tests.support.harness import Site, wait_for
from tests.support.inference_drills import FUNCTIONS, replica_workers

X = np.arange(8, dtype=np.float32).reshape(2, 4)


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("handles")) as site:
        with site.add("a", *FUNCTIONS).connect() as mesh:
            mesh.deploy("double", models.scaler(site.folder / "double.onnx", 2), pre="paced", post="packed")
        yield site["a"]


@pytest.fixture
def mesh(agent):
    with agent.connect() as mesh:
        yield mesh


def test_answers_say_where_they_came_from(mesh):
    model = mesh.model("double")
    outputs, reply = model.infer({"x": X}, outputs=["y"]), model.call(bytearray(X.tobytes()))
    assert list(outputs) == ["y"]
    assert outputs["y"].tobytes() == reply == (2 * X).tobytes()
    for answer in (outputs, reply, *pickle.loads(pickle.dumps((outputs, reply)))):
        assert (answer.version, answer.node, answer.device.split("/")[0]) == (1, "a", "a")
        assert 0 < answer.timings_ms["run"] < answer.timings_ms["total"]


def test_threads_share_a_handle(mesh):
    model = mesh.model("double")
    with ThreadPoolExecutor(8) as pool:
        sums = pool.map(lambda n: model.infer({"x": X + n})["y"].sum(), range(200))
        assert list(sums) == [2 * (X + n).sum() for n in range(200)]


def test_a_request_larger_than_a_frame(mesh):
    x = np.arange(9_000_000, dtype=np.float32).reshape(-1, 4)
    assert np.array_equal(mesh.model("double").infer({"x": x})["y"], 2 * x)


def test_with_asyncio(agent):
    async def main():
        async with edgesched.connect_async(state_dir=agent.state_dir) as mesh:
            model = await mesh.model("double")
            outputs, reply = await asyncio.gather(model.infer({"x": X}), model.call(X.tobytes()))
            assert outputs["y"].tobytes() == reply == (2 * X).tobytes()
        with pytest.raises(edgesched.Unreachable):
            await model.infer({"x": X})

    asyncio.run(main())


@pytest.mark.parametrize(
    ("ask", "words"),
    [
        (lambda mesh: mesh.model("a/b"), "invalid: the model's name"),
        (lambda mesh: mesh.model("duble").infer({"x": X}), "not_found: .*did you mean 'double'"),
        (lambda mesh: mesh.model("double").infer(X), "invalid: inputs must be a dict"),
        (lambda mesh: mesh.model("double").infer({0: X}), "invalid: the name of an input"),
        (lambda mesh: mesh.model("double").infer({"\ud800": X}), "invalid: the name of an input"),
        (lambda mesh: mesh.model("double").infer({"z": X}), "invalid: .*x"),
        (lambda mesh: mesh.model("double").infer({"x": X}, outputs="y"), "invalid: outputs must be a list"),
        (lambda mesh: mesh.model("double").infer({"x": X}, deadline_ms="20"), "invalid: deadline_ms"),
        (lambda mesh: mesh.model("double").infer({"x": X}, deadline_ms=np.nan), "invalid: deadline_ms"),
        (lambda mesh: mesh.model("double").call("text"), "invalid: `call` takes bytes"),
        (lambda mesh: mesh.model("double").call(X.tobytes(), deadline_ms=1), "deadline_missed"),
        (lambda mesh: mesh.model("double").call(b"odd"), "raised: .*ValueError"),
    ],
)
def test_bad_requests(mesh, ask, words):
    with pytest.raises(edgesched.TaskError, match=words):
        ask(mesh)


def test_closing_the_mesh_ends_the_calls_that_wait(agent, mesh):
    (worker,), model = replica_workers(agent), mesh.model("double")
    worker.send_signal(signal.SIGSTOP)
    try:
        with ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(model.infer, {"x": X})
            wait_for(lambda: mesh._client.router._inflight, "the request to start")
            mesh.close()
            assert isinstance(waiting.exception(30), edgesched.Unreachable)
    finally:
        worker.send_signal(signal.SIGCONT)
    with pytest.raises(edgesched.Unreachable):
        model.infer({"x": X})


def test_a_request_waits_for_the_only_replica_to_return(agent, mesh):
    (worker,), model = replica_workers(agent), mesh.model("double")
    model.infer({"x": X})
    worker.kill()
    assert np.array_equal(model.infer({"x": X}, deadline_ms=60_000)["y"], 2 * X)
