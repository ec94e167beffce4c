"""A model's answered, missed and failed are what its callers saw, whichever way they called."""

import asyncio
import json
import subprocess
import sys
import urllib.error
import urllib.request
from collections import Counter

import msgspec
import numpy as np
import pytest

import edgesched
from edgesched._errors import TaskError
from edgesched._protocol.wire import Outcomes, decode_message
from tests.support import models
from tests.support.harness import wait_for
from tests.support.mesh import MqttService, frozen_replicas

X = {"x": np.ones((1, 4), np.float32)}
NEVER_CLOSES = """import sys, edgesched, numpy
edgesched.connect(state_dir=sys.argv[1]).model("m").infer({"x": numpy.ones((1, 4), "f")})"""
OUTCOMES = ("answered", "missed", "failed")


def test_each_request_counts_once_as_its_caller_saw_it(site, tmp_path):
    site.add("a", "--http-port=0")
    for name in "bc":
        site.add(name, "--label=serves=yes", "--no-coordinate")
    url = f"http://127.0.0.1:{site.ready()['nodes'][0]['http_port']}"
    login, seen = site["a"].add_service("camera"), Counter()

    def fetch(path, body=None):
        request = urllib.request.Request(url + path, body, {"Authorization": f"Bearer {login['password']}"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30) as reply:
            return reply.read().decode()

    def over_http(inputs, deadline_ms):
        tensors = [{"name": name, "datatype": "FP32", "shape": [1, 4], "data": [1] * 4} for name in inputs]
        body = {"inputs": tensors, "parameters": {"deadline_ms": deadline_ms}}
        fetch("/v2/models/m/infer", json.dumps(body).encode())

    async def awaited(inputs, deadline_ms):
        async with edgesched.connect_async(state_dir=site["a"].state_dir) as brief:
            await brief.model("m").infer(inputs, deadline_ms=deadline_ms)

    def ask_every_way(inputs, deadline_ms):
        for ask in (
            lambda: mesh.model("m").infer(inputs, deadline_ms=deadline_ms),
            lambda: asyncio.run(awaited(inputs, deadline_ms)),
            lambda: over_http(inputs, deadline_ms),
            lambda: mesh.submit({"model": "m", "inputs": inputs, "deadline_ms": deadline_ms}).result(30),
        ):
            try:
                ask()
                seen["answered"] += 1
            except TaskError as error:
                seen["missed" if error.code == "deadline_missed" else "failed"] += 1
            except urllib.error.HTTPError as error:
                error.close()
                seen["missed" if error.code == 504 else "failed"] += 1

    def shown():
        (model,) = mesh.status()["models"]
        return tuple(model[outcome] for outcome in OUTCOMES)

    def expect(*counts):
        assert tuple(seen[outcome] for outcome in OUTCOMES) == counts
        wait_for(lambda: shown() == counts, f"{counts} in the status")

    with site["a"].connect() as mesh:
        mesh.deploy("m", models.scaler(tmp_path / "m.onnx", 2), needs={"labels": {"serves": "yes"}})
        ask_every_way(X, 20_000)
        ask_every_way({"wrong": X["x"]}, 20_000)
        with MqttService(site.mqtt_port("a"), login) as camera:
            camera._client.publish("edgesched/v1/default/infer/camera/m/one", b"the model has no pre", 1)
            assert b"invalid" in camera._messages.get(timeout=30).payload
            seen["failed"] += 1
        subprocess.run([sys.executable, "-c", NEVER_CLOSES, site["a"].state_dir], check=True, timeout=60)
        seen["answered"] += 1
        expect(5, 0, 5)

        with frozen_replicas(site["b"]), frozen_replicas(site["c"]):  # so each is tried at both
            ask_every_way(X, 350)
        expect(5, 4, 5)

        for name in "bc":
            site[name].kill()
        wait_for(lambda: not mesh.status()["models"][0]["replicas"], "the replicas to go")
        ask_every_way(X, 50)
        expect(5, 8, 5)
        wait_for(lambda: 'inference_missed_total{model="m"} 8.0' in fetch("/metrics"), "the metric")
        assert shown() == (5, 8, 5)


@pytest.mark.parametrize("outcome", OUTCOMES)
def test_a_count_is_refused_if_a_few_of_it_would_not_fit_in_a_status(outcome):
    report = Outcomes("m", **{"missed": 0, outcome: 2**62})
    with pytest.raises(msgspec.ValidationError, match="Expected `int` <="):
        decode_message(msgspec.msgpack.encode(report))
