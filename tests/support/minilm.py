"""The real all-MiniLM-L6-v2, called in every way that the mesh offers, for a test and a benchmark."""

import contextlib
import http.client
import json
import secrets

import msgpack
import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

from examples import search
from tests.support.mesh import MqttService

OUTPUT = "last_hidden_state"
FLAGS = ["--http-port=0", "--function=tokenise=examples.search:pre", "--function=pool=examples.search:post"]


def download():
    hf_hub_download(search.REPOSITORY, "tokenizer.json")
    return hf_hub_download(search.REPOSITORY, "onnx/model.onnx")


def plain_onnxruntime(path):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run([OUTPUT], inputs)[0]


@contextlib.contextmanager
def ways(site, through):
    """By name: functions from the inputs to the output. The model must be deployed as `minilm`."""
    login = site[through].add_service("reader")
    node = next(node for node in site.ready()["nodes"] if node["name"] == through)
    with (
        site[through].connect() as mesh,
        MqttService(node["mqtt_port"], login) as mqtt,
        contextlib.closing(http.client.HTTPConnection("127.0.0.1", node["http_port"], timeout=60)) as web,
    ):
        model = mesh.model("minilm")
        yield {
            "SDK infer": lambda inputs: model.infer(inputs)[OUTPUT],
            "SDK task": lambda inputs: (
                mesh.submit({"model": "minilm", "inputs": inputs}).result(60).named[OUTPUT]
            ),
            "HTTP, JSON": lambda inputs: _http_json(web, login, inputs),
            "HTTP, binary": lambda inputs: _http_binary(web, login, inputs),
            "MQTT, JSON": lambda inputs: _mqtt_json(mqtt, inputs),
            "MQTT, msgpack": lambda inputs: _mqtt_msgpack(mqtt, inputs),
        }


def _post(web, login, body, headers):
    web.request(
        "POST", "/v2/models/minilm/infer", body, {"Authorization": f"Bearer {login['password']}"} | headers
    )
    response = web.getresponse()
    content = response.read()
    assert response.status == 200, content
    return response, content


def _described(inputs, content):
    return [{"name": name, "datatype": "INT64", "shape": x.shape} | content(x) for name, x in inputs.items()]


def _http_json(web, login, inputs):
    body = json.dumps({"inputs": _described(inputs, lambda x: {"data": x.ravel().tolist()})}).encode()
    (output,) = json.loads(_post(web, login, body, {"Content-Type": "application/json"})[1])["outputs"]
    assert (output["name"], output["datatype"]) == (OUTPUT, "FP32")
    return np.array(output["data"], np.float32).reshape(output["shape"])


def _http_binary(web, login, inputs):
    described = _described(inputs, lambda x: {"parameters": {"binary_data_size": x.nbytes}})
    head = json.dumps({"inputs": described, "parameters": {"binary_data_output": True}}).encode()
    body = head + b"".join(x.tobytes() for x in inputs.values())
    response, content = _post(web, login, body, {"Inference-Header-Content-Length": str(len(head))})
    length = int(response.headers["Inference-Header-Content-Length"])
    (output,) = json.loads(content[:length])["outputs"]
    return np.frombuffer(content[length:], np.float32).reshape(output["shape"])


def _mqtt_output(mqtt, encode, inputs):
    result = mqtt.run(encode({"id": secrets.token_hex(8), "model": "minilm", "inputs": inputs}))
    assert result["state"] == "succeeded", result
    (output,) = result["outputs"]
    assert (output["name"], output["dtype"]) == (OUTPUT, "float32")
    return output


def _mqtt_json(mqtt, inputs):
    output = _mqtt_output(mqtt, json.dumps, {name: x.tolist() for name, x in inputs.items()})
    return np.array(output["data"], np.float32).reshape(output["shape"])


def _mqtt_msgpack(mqtt, inputs):
    raw = {name: {"dtype": "int64", "shape": x.shape, "data": x.tobytes()} for name, x in inputs.items()}
    output = _mqtt_output(mqtt, msgpack.packb, raw)
    return np.frombuffer(output["data"], np.float32).reshape(output["shape"])
