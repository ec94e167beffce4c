"""Dynamic batching, from a caller to onnxruntime and back."""

import asyncio

import numpy as np
from onnx import TensorProto
from onnx.helper import make_node

import edgesched
from tests import models
from tests.harness import wait_for

WIDTH, LAYERS = 1024, 4


def product(path, operator, *more):
    """Each run reads all the weights, however few its rows, so that joining them pays on any machine."""
    names = ["x", *(f"h{layer}" for layer in range(LAYERS))]
    nodes = [make_node("MatMul", [names[i], "eye"], [names[i + 1]]) for i in range(LAYERS)]
    nodes.append(make_node(operator, [names[-1], *more], ["y"]))
    kind = (TensorProto.FLOAT, ["n", WIDTH])
    weights = {"eye": np.eye(WIDTH, dtype=np.float32), "first_axis": np.array(0)}
    return models.save(path, nodes, {"x": kind}, {"y": kind}, weights)


def test_batches_start_under_load_and_never_for_a_model_that_mixes_its_rows(site):
    agent = site.start("a")["a"]
    random = np.random.default_rng(0)

    async def burst():
        """The answers of both models are their inputs, if each request runs by itself."""
        rows = [1, 1, 0, 1, 1] * 4  # a request with no rows, which cannot be joined, must not end batching
        inputs = [random.random((count, WIDTH), np.float32) for count in rows]
        async with edgesched.connect_async(state_dir=agent.state_dir) as mesh:
            for name in ("mixing", "plain"):
                model = mesh.model(name)
                answers = await asyncio.gather(*(model.infer({"x": x}) for x in inputs))
                for x, answer in zip(inputs, answers, strict=True):
                    np.testing.assert_array_equal(answer["y"], x)
            status = await mesh.status()
        largest = {model["name"]: model["replicas"][0]["largest_batch"] for model in status["models"]}
        assert largest["mixing"] == 1
        return largest["plain"] > 1

    with agent.connect() as mesh:
        mesh.deploy("plain", product(site.folder / "plain.onnx", "Identity"))
        mesh.deploy("mixing", product(site.folder / "mixing.onnx", "CumSum", "first_axis"))
    wait_for(lambda: asyncio.run(burst()), "batches to start", 60)
    asyncio.run(burst())
