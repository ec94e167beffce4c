"""The HTTP port of real agents, through NVIDIA's client and plain requests."""

import asyncio
import gzip
import http.client
import json
import selectors
import signal
import socket
import sys
from contextlib import ExitStack, closing, suppress
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import psutil
import pytest
import tritonclient.http as triton
import tritonclient.http.aio as triton_aio
from onnx import helper
from tritonclient.http.auth import BasicAuth
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from edgesched_agent.http import limits
from tests.mesh.test_manual import blocks, run_on
from tests.support import models
from tests.support.harness import Site, wait_for

X = np.array([[1, 2, 3, 4]], np.float32)
INFER = "/v2/models/scale/infer"
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
SAMPLES = {
    "bool": np.array([True, False]),
    **{name: np.array([np.iinfo(name).min, np.iinfo(name).max], name) for name in INTEGERS},
    **{f"float{n}": np.array([0.1, np.nan, np.inf, -np.inf], f"float{n}") for n in (16, 32, 64)},
    "bfloat16": np.array([0.1, -3e38], ml_dtypes.bfloat16),
}
WORDS = np.array(["", 'a "NaN", [é]\\'], object)


def identity(path, arrays):
    kinds = {name: (helper.np_dtype_to_tensor_dtype(array.dtype), ["n"]) for name, array in arrays.items()}
    nodes = [helper.make_node("Identity", [name], [f"{name}_out"]) for name in kinds]
    return models.save(path, nodes, kinds, {f"{name}_out": kind for name, kind in kinds.items()})


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """`a` coordinates, `b` has the replicas, and the requests go to `c`."""
    folder = tmp_path_factory.mktemp("http")
    with Site(folder) as site:
        site.add("a")
        site.add("b", "--no-coordinate", "--http-port=0")
        site.add("c", "--no-coordinate", environment={"EDGESCHED_HTTP_PORT": "0"})
        ports = {node["name"]: node["http_port"] for node in site.ready()["nodes"]}
        assert ports["a"] is None
        password = site["a"].add_service("camera")["password"]
        with site["a"].connect() as mesh:
            mesh.deploy("scale", models.scaler(folder / "scale.onnx", 2), replicas=1, needs={"node": "b"})
            for name, arrays in {"every": SAMPLES, "words": {"string": WORDS}}.items():
                mesh.deploy(name, identity(folder / f"{name}.onnx", arrays), replicas=1, needs={"node": "b"})
        login = {"Authorization": f"Bearer {password}"}
        yield SimpleNamespace(site=site, port=ports["c"], ports=ports, password=password, login=login)


@pytest.fixture
def client(served):
    with triton.InferenceServerClient(f"127.0.0.1:{served.port}", concurrency=4) as client:
        client.register_plugin(BasicAuth("camera", served.password))
        yield client


def given(name, array, binary=True):
    one = triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
    return one.set_data_from_numpy(array, binary_data=binary)


def written(parameters=None, **changes):
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 4], "data": X.tolist()} | changes
    return json.dumps({"inputs": [tensor], "parameters": parameters}).encode()


def call(served, path, body=None, **headers):
    headers = served.login | {name.replace("_", "-"): value for name, value in headers.items()}
    with closing(http.client.HTTPConnection("127.0.0.1", served.port, timeout=30)) as connection:
        connection.request("GET" if body is None else "POST", path, body, headers)
        reply = connection.getresponse()
        return reply.status, json.loads(reply.read())


def test_the_manual_s_examples(served):
    variables = {"PORT": str(served.port), "PASSWORD": served.password, "no_proxy": "127.0.0.1"}
    (curl,), (reply,), (script,) = (blocks("docs/guides/http.md", kind) for kind in ("sh", "json", "python"))
    assert json.loads(run_on(served.site["c"], "bash", "-ec", curl, **variables)) == json.loads(reply)
    assert run_on(served.site["c"], sys.executable, "-c", script, **variables) == "[[2. 4. 6. 8.]]\n"


def test_an_agent_that_has_just_started_denies_nothing(site, tmp_path):
    site.start("a")
    login = {"Authorization": f"Bearer {site['a'].add_service('camera')['password']}"}
    with site["a"].connect() as mesh:
        mesh.deploy("scale", models.scaler(tmp_path / "scale.onnx", 2))
    with socket.create_server(("127.0.0.1", 0)) as free:
        late = SimpleNamespace(port=free.getsockname()[1], login=login)

    def status(path=INFER):
        with suppress(ConnectionError):
            return call(late, path, written({"deadline_ms": 300}) if path == INFER else None)[0]

    site["a"].process.send_signal(signal.SIGSTOP)
    site.add("b", "--no-coordinate", f"--http-port={late.port}")
    assert wait_for(status) == 503  # it has no records
    site["a"].process.send_signal(signal.SIGCONT)
    wait_for(lambda: status() == 200)
    with site["a"].connect() as mesh:
        mesh.deploy("scale", tmp_path / "scale.onnx", needs={"node": "b"})
    site["b"].end()
    site["a"].process.send_signal(signal.SIGSTOP)
    site["b"].start()
    assert wait_for(status) == 504  # it has records, and waited for routes
    site["a"].process.send_signal(signal.SIGCONT)
    wait_for(lambda: status() == status("/v2/models/scale/ready") == 200)


def test_probes_need_no_login(served):
    with triton.InferenceServerClient(f"127.0.0.1:{served.port}") as stranger:
        assert stranger.is_server_live() and stranger.is_server_ready()
        assert stranger.is_model_ready("scale") and stranger.is_model_ready("scale", "1")
        assert not stranger.is_model_ready("scale", "2") and not stranger.is_model_ready("other")
    assert "scale" not in call(served, "/v2/models/scal/ready", Authorization="")[1]["error"]
    for path, body in [
        *((path, None) for path in ("/v2", "/v2/models/scale", "/v2/models/scale/config")),
        ("/v2/repository/index", b""),
        (INFER, written()),
    ]:
        assert call(served, path, body, Authorization="")[0] == 401
        assert call(served, path, body)[0] == 200


def test_metadata(client):
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    assert client.get_model_metadata("scale", "1") == {
        "name": "scale",
        "versions": ["1"],
        "platform": "onnx_onnxv1",
        "inputs": [{"name": "x", "datatype": "FP32", "shape": [-1, 4]}],
        "outputs": [{"name": "y", "datatype": "FP32", "shape": [-1, 4]}],
    }
    last = client.get_model_config("words")["output"][-1]
    assert last == {"name": "string_out", "data_type": "TYPE_STRING", "dims": [-1]}
    index = [{"name": name, "version": "1", "state": "READY"} for name in ("every", "scale", "words")]
    assert client.get_model_repository_index() == index


@pytest.mark.parametrize("binary_in", [False, True])
@pytest.mark.parametrize("binary_out", [False, True])
@pytest.mark.parametrize("size", [None, 0], ids=["full", "empty"])
def test_every_datatype(client, binary_in, binary_out, size):
    arrays = {name: array[:size] for name, array in SAMPLES.items()}
    inputs = [given(name, array, binary_in or name == "bfloat16") for name, array in arrays.items()]
    outputs = [
        triton.InferRequestedOutput(f"{name}_out", binary_out or name == "bfloat16")
        for name in reversed(arrays)
    ]
    result = client.infer("every", inputs, outputs=outputs)
    for name, array in arrays.items():
        answer = result.as_numpy(f"{name}_out")
        assert (answer.dtype, answer.tobytes()) == (array.dtype, array.tobytes())
    outputs = [triton.InferRequestedOutput("string_out", binary_out)]
    words = client.infer("words", [given("string", WORDS[:size], binary_in)], outputs=outputs)
    assert [one.decode() if binary_out else one for one in words.as_numpy("string_out")] == list(WORDS[:size])


@pytest.mark.parametrize("size", [None, 0], ids=["full", "empty"])
def test_bfloat16_listed_in_json(served, size):
    """Through `b`, since this loads numpy, which nothing else that `c` is asked may do."""
    inputs = [given(name, array[:size]) for name, array in SAMPLES.items()]
    with triton.InferenceServerClient(f"127.0.0.1:{served.ports['b']}") as client:
        client.register_plugin(BasicAuth("camera", served.password))
        result = client.infer("every", inputs, outputs=[triton.InferRequestedOutput("bfloat16_out", False)])
    assert result.get_output("bfloat16_out")["data"] == SAMPLES["bfloat16"][:size].astype(float).tolist()


def test_chosen_outputs_and_the_id(client):
    inputs = [given(name, array) for name, array in SAMPLES.items()]
    outputs = [triton.InferRequestedOutput("int8_out", False), triton.InferRequestedOutput("bool_out")]
    name = 'é\r\nX: "\x1b'
    reply = client.infer("every", inputs, "1", outputs, request_id=name).get_response()
    assert (reply["id"], reply["model_version"]) == (name, "1")
    assert {one["name"]: "data" in one for one in reply["outputs"]} == {"int8_out": True, "bool_out": False}


@pytest.mark.parametrize(
    ("coding", "binary"), [("gzip", True), ("deflate", False), (None, False), (None, True)]
)
def test_large_tensors(client, coding, binary):
    x = np.random.default_rng(0).random((300_000 if binary else 20_000, 4), np.float32)
    result = client.infer(
        "scale",
        [given("x", x, binary)],
        outputs=[triton.InferRequestedOutput("y", binary)],
        request_compression_algorithm=coding,
        response_compression_algorithm=coding,
    )
    assert np.array_equal(result.as_numpy("y"), 2 * x)


def test_the_concurrent_clients(served, client):
    pending = [client.async_infer("scale", [given("x", n * X)]) for n in range(8)]
    expected = [(2 * n * X).tolist() for n in range(8)]
    assert [one.get_result().as_numpy("y").tolist() for one in pending] == expected

    async def ask():
        async with triton_aio.InferenceServerClient(f"127.0.0.1:{served.port}") as aio:
            calls = (aio.infer("scale", [given("x", n * X)], headers=dict(served.login)) for n in range(8))
            return [result.as_numpy("y").tolist() for result in await asyncio.gather(*calls)]

    assert asyncio.run(ask()) == expected


def test_what_is_not_supported_says_so(client):
    shared = triton.InferInput("x", [1, 4], "FP32").set_shared_memory("region", 16)
    classes = [triton.InferRequestedOutput("y", class_count=2)]
    for attempt in (
        lambda: client.infer("scale", [shared]),
        lambda: client.infer("scale", [given("x", X)], outputs=classes),
        lambda: client.infer("scale", [given("x", X)], sequence_id=7),
        lambda: client.register_system_shared_memory("region", "/key", 16),
        lambda: client.load_model("scale"),
        client.get_inference_statistics,
    ):
        with pytest.raises(InferenceServerException, match=r"\[400\].*not supported"):
            attempt()


@pytest.mark.parametrize(
    ("path", "body", "headers", "status", "words"),
    [
        ("/v3/%1b", None, {}, 404, r"no route '/v3/\x1b'"),
        (INFER, None, {}, 405, "takes POST"),
        ("/v2/models/scal/infer", written(), {}, 404, "did you mean 'scale'"),
        ("/v2/models/scale/versions/2/infer", written(), {}, 404, "serves version 1"),
        (INFER, b"{", {}, 400, "malformed JSON"),
        (INFER, written(name="z"), {}, 400, "float32"),
        (INFER, written(datatype="FP64"), {}, 400, "float32"),
        (INFER, written(shape=[2**40, 4]), {}, 413, "over the limit"),
        (INFER, written({"deadline_ms": 0.001}), {}, 504, "deadline_missed"),
        (INFER, written({"timeout": 1, "deadline_ms": 9000}), {}, 504, "deadline_missed"),
        (INFER, written(), {"Content_Length": str(2**40)}, 413, "256.0 MiB"),
        (INFER, written(), {"Content_Encoding": "br"}, 415, "gzip or deflate"),
        (INFER, written(), {"Content_Encoding": "gzip"}, 400, "not gzip"),
        (INFER, gzip.compress(written(), mtime=0)[:-4], {"Content_Encoding": "gzip"}, 400, "cut short"),
        (INFER, written(), {"Inference_Header_Content_Length": "999"}, 400, "length of the JSON"),
        (INFER, written(), {"Authorization": "Bearer \xff"}, 401, "not the password"),
        (INFER, written(), {"Authorization": "Basic \xff"}, 401, "base64"),
    ],
    ids=lambda value: value if isinstance(value, int) else "",
)
def test_errors(served, path, body, headers, status, words):
    got, reply = call(served, path, body, **headers)
    assert got == status and words in reply["error"], reply


def test_malformed_http_stays_out_of_the_log(served):
    with socket.create_connection(("127.0.0.1", served.port), 30) as sock:
        sock.sendall(b"GET /v2 HTTP/1.1\r\nplanted\x1b text\r\n\r\n")
        assert b" 400 " in sock.recv(64)
    assert "planted" not in served.site["c"].log


def test_connections_are_bounded(served):
    with ExitStack() as held, selectors.DefaultSelector() as selector:
        for _ in range(limits.CONNECTIONS + 1):
            sock = held.enter_context(socket.create_connection(("127.0.0.1", served.port), 30))
            sock.send(b"G")  # until then, the port cannot tell whether to answer with TLS
            selector.register(sock, selectors.EVENT_READ)
        refused = selector.select(30)
        assert 0 < len(refused) < 32 and b" 503 " in refused[0][0].fileobj.recv(64)
    agent = psutil.Process(served.site["c"].process.pid)
    wait_for(lambda: agent.num_fds() < limits.CONNECTIONS / 2)
    assert call(served, "/v2")[0] == 200


def test_a_revoked_password_is_refused_at_once(served):
    bearer = f"Bearer {served.site['a'].add_service('guest')['password']}"
    assert call(served, INFER, written(), Authorization=bearer)[0] == 200
    assert served.site["c"].cli("service", "revoke", "guest").returncode == 0
    assert call(served, INFER, written(), Authorization=bearer)[0] == 401


def test_the_agent_has_not_loaded_numpy(served):
    mapped = "".join(one.path for one in psutil.Process(served.site["c"].process.pid).memory_maps())
    assert "aiohttp" in mapped and "numpy" not in mapped and "onnxruntime" not in mapped


def test_requests_need_no_coordinator(served):
    served.site["a"].kill()
    for _ in range(20):
        status, reply = call(served, INFER, written({"deadline_ms": 5000}))
        assert status == 200 and reply["outputs"][0]["data"] == [2, 4, 6, 8], reply
    assert call(served, "/v2/health/ready")[0] == 200
    assert served.site["c"].end() == 0
