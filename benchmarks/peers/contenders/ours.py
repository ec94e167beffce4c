"""edgesched, as users run it: agents in processes of their own, with TLS, and all work in their workers."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import edgesched
from benchmarks.peers.driver import Work, crowd, from_futures, poster
from tests.support.harness import Site


def _tasks(mesh: edgesched.Mesh, **fields: Any) -> Work:
    return from_futures(
        lambda array: mesh.submit({"function": "echo", "args": [array], **fields}),
        lambda task: task.result(60).outputs[0],
    )


@contextmanager
def lone(folder: Path) -> Iterator[dict[str, Work]]:
    with Site(folder) as site, site.add("a").connect() as mesh:
        yield {"task": _tasks(mesh)}


@contextmanager
def start(folder: Path) -> Iterator[dict[str, Work]]:
    """Two agents, so that a durable task has two copies."""
    import msgpack

    from tests.support.mesh import MqttService

    with Site(folder) as site, site.start("a", "b")["a"].connect() as mesh:
        login = site["a"].add_service("bench")

        def over_mqtt(array: np.ndarray) -> np.ndarray:
            argument = {"dtype": "float32", "shape": array.shape, "data": array.tobytes()}
            result = service.run(msgpack.packb({"function": "echo", "args": [argument], "durable": False}))
            return np.frombuffer(result["outputs"][0]["data"], np.float32)[None]

        with MqttService(site.mqtt_port("a"), login) as service:
            yield {"task": _tasks(mesh, durable=False), "durable": _tasks(mesh), "brokered": Work(over_mqtt)}


@contextmanager
def serving(folder: Path) -> Iterator[dict[str, Work]]:
    """One replica of an ONNX identity model."""
    import uvloop
    from onnx import TensorProto, helper

    from tests.support import models

    kind = (TensorProto.FLOAT, [1, "n"])
    identity = models.save(
        folder / "identity.onnx", [helper.make_node("Identity", ["x"], ["y"])], {"x": kind}, {"y": kind}
    )
    with Site(folder) as site, site.add("a", "--http-port=0").connect() as mesh:
        mesh.deploy("identity", identity)
        model, password = mesh.model("identity"), site["a"].add_service("bench")["password"]
        port = mesh.status()["nodes"][0]["http_port"]
        post = poster(port, "/v2/models/identity/infer", {"Authorization": f"Bearer {password}"})

        def over_http(array: np.ndarray) -> np.ndarray:
            tensor = {"name": "x", "datatype": "FP32", "shape": array.shape, "data": array[0].tolist()}
            return np.array(post({"inputs": [tensor]})["outputs"][0]["data"], np.float32)[None]

        async def many(arrays: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
            async with edgesched.connect_async(state_dir=site["a"].state_dir) as other:
                handle = other.model("identity")
                return (one["y"] for one in await crowd(lambda array: handle.infer({"x": array}), arrays))

        infer = Work(lambda array: model.infer({"x": array})["y"], lambda arrays: uvloop.run(many(arrays)))
        yield {"infer": infer, "http": Work(over_http)}


@contextmanager
def slow(folder: Path) -> Iterator[dict[str, Work]]:
    from benchmarks.peers.contenders.direct import SOURCE, WIDTH, sizes

    steps, path = sizes(folder)
    with Site(folder) as site, site.add("a").connect() as mesh:
        kernel = mesh.kernel("slow", SOURCE, durable=False, needs={"device_type": "cpu"})
        out, handles = edgesched.out((1, WIDTH), "float32"), []

        def infer(array: np.ndarray) -> np.ndarray:
            if not handles:  # not before: beside a replica, kernels run at idle priority
                mesh.deploy("slow", path)
                handles.append(mesh.model("slow"))
            return handles[0].infer({"x": array})["y"]

        run = Work(lambda array: kernel((WIDTH,), None, array, out, np.int32(steps)).result(60).outputs[0])
        yield {"kernel": run, "model": Work(infer)}


@contextmanager
def moving(folder: Path) -> Iterator[dict[str, Any]]:
    """From one node's disk to another's, checksum and all, for a task that needs it there."""
    import psutil

    from benchmarks.peers.contenders.floor import BLOB_BYTES, write_blob

    with Site(folder) as site:
        site.add("a")
        site.add("b", "--cache-size=0")
        site.ready()
        ref = (
            site["a"].cli("data", "put", write_blob(folder / "blob"), "--node=a", "--copies=1").stdout.strip()
        )
        (folder / "blob").unlink()

        def peaks_mib() -> list[float]:
            pages = [Path(f"/proc/{agent.process.pid}/status").read_text() for agent in site.agents.values()]
            return [max(int(page.partition("VmHWM:")[2].split()[0]) for page in pages) / 1024]

        def move() -> list[float]:
            loopback = psutil.net_io_counters().bytes_recv
            result = mesh.submit({"function": "size", "args": [{"ref": ref}], "needs": {"node": "b"}}).result(
                300
            )
            assert (
                result.outputs == [BLOB_BYTES]
                and psutil.net_io_counters().bytes_recv - loopback >= BLOB_BYTES
            )
            time.sleep(0.5)  # for the cache to drop it
            return [BLOB_BYTES / 1000 / result.timings_ms["transfer"]]

        with site["a"].connect() as mesh:
            yield {"blob": move, "peak": peaks_mib}


@contextmanager
def resting(folder: Path) -> Iterator[dict[str, Any]]:
    with Site(folder) as site:
        status = site.start("a", "b").ready()
        assert (status["coordinator"], status["broker"]) == ("a", "mosquitto")
        yield {"ready": list}
