"""Batching, from a caller to onnxruntime and back."""

import asyncio

import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node

import edgesched
from tests.support import models
from tests.support.harness import wait_for

WIDTH, LAYERS = 1024, 4


def product(path, operator, *more):
    """Each run reads all the weights, so that requests queue on any machine."""
    names = ["x", *(f"h{layer}" for layer in range(LAYERS))]
    nodes = [make_node("MatMul", [names[i], "eye"], [names[i + 1]]) for i in range(LAYERS)]
    nodes.append(make_node(operator, [names[-1], *more], ["y"]))
    kind = (TensorProto.FLOAT, ["n", WIDTH])
    weights = {"eye": np.eye(WIDTH, dtype=np.float32), "first_axis": np.array(0)}
    return models.save(path, nodes, {"x": kind}, {"y": kind}, weights)


def test_only_a_model_deployed_with_batch_is_batched_and_every_caller_gets_its_own_answer(site):
    agent = site.start("a")["a"]
    random = np.random.default_rng(0)

    async def burst():
        inputs = [random.random((count, WIDTH), np.float32) for count in [1, 1, 0, 1, 1] * 4]
        frames = [np.array([[n, n + 0.5, 0, 0]], np.float32) * (n % 2) for n in range(1, 21)]
        async with edgesched.connect_async(state_dir=agent.state_dir) as mesh:
            for name in ("mixing", "plain"):
                answers = await asyncio.gather(*(mesh.model(name).infer({"x": x}) for x in inputs))
                for x, answer in zip(inputs, answers, strict=True):
                    np.testing.assert_array_equal(answer["y"], x)
            answers = await asyncio.gather(*(mesh.model("mislabelled").infer({"x": x}) for x in frames))
            assert [answer["y"].tolist() for answer in answers] == [x[x > 0].tolist() for x in frames]
            status = await mesh.status()
        largest = {model["name"]: model["replicas"][0]["largest_batch"] for model in status["models"]}
        assert largest["mixing"] == largest["mislabelled"] == 1
        return largest["plain"] > 1 and any("no longer batches" in text for text in status["warnings"])

    done = agent.cli("model", "deploy", "plain", product(site.folder / "plain.onnx", "Identity"), "--batch")
    assert done.returncode == 0, done.stderr
    with agent.connect() as mesh:
        mesh.deploy("mixing", product(site.folder / "mixing.onnx", "CumSum", "first_axis"))
        mesh.deploy("mislabelled", models.detector(site.folder / "mislabelled.onnx", "n"), batch=True)
        with pytest.raises(edgesched.TaskError, match=r"invalid: .*y: float32\[found\] does not share"):
            mesh.deploy("detector", models.detector(site.folder / "detector.onnx"), batch=True)
    wait_for(lambda: asyncio.run(burst()), "a batch, and a warning", 60)
