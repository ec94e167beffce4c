"""Kernels, tasks and an MQTT service that the end-to-end tests share."""

import contextlib
import json
import queue
import secrets
import socket

import msgpack
import numpy as np
import paho.mqtt.client as mqtt
import psutil
import pytest

import edgesched
from tests.support.harness import wait_for

SOURCE = """
__kernel void scale(__global const float *x, __global float *y, float k) {
    int i = get_global_id(0);
    y[i] = k * x[i];
}
__kernel void ends(__global const float *x, __global float *y, int n) { y[0] = x[0] + x[n - 1]; }
__kernel void forever(volatile __global int *y) { while (y[0] == 0) y[1]++; }
__kernel void stray(__global float *y) { y[get_global_id(0) * 100000000L + 100000] = 1; }
"""


def scale_task(**more):
    return {
        "kind": "opencl",
        "kernel": "scale",
        "source": SOURCE,
        "global_size": [4],
        "args": [
            {"mode": "in", "dtype": "float32", "data": [1, 2, 3, 4]},
            {"mode": "out", "dtype": "float32", "shape": [4]},
            {"mode": "value", "dtype": "float32", "data": 2.5},
        ],
    } | more


def one_output_task(kernel, dtype, **more):
    return scale_task(kernel=kernel, args=[{"mode": "out", "dtype": dtype, "shape": [4]}], **more)


def ends_task(ref, count, **more):
    args = [{"ref": ref}, edgesched.out(1, "float32"), np.int32(count)]
    return scale_task(kernel="ends", global_size=[1], args=args, **more)


def hold_task(folder, name, **more):
    return {"function": "hold", "args": [{"data": str(folder)}, {"data": name}]} | more


def started(folder, name):
    path = folder / f"{name}.started"
    return wait_for(lambda: path.exists() and path.read_text().split(), f"{name} to start")


def release(folder, name):
    (folder / f"{name}.go").touch()


def blob_sizes(agent):
    sizes = []
    for path in (agent.state_dir / "blobs").iterdir():
        with contextlib.suppress(FileNotFoundError):
            sizes.append(path.stat().st_size)
    return sorted(sizes)


@contextlib.contextmanager
def frozen_replicas(agent):
    children = psutil.Process(agent.process.pid).children(recursive=True)
    workers = [child for child in children if "serving.runtime" in " ".join(child.cmdline())]
    assert workers
    try:
        for worker in workers:
            worker.suspend()
        yield
    finally:
        for worker in workers:
            worker.resume()


def refusal(call, *args, **options):
    with pytest.raises(edgesched.TaskError) as caught:
        call(*args, **options)
    return caught.value


def _unpack(payload):
    return msgpack.unpackb(payload, strict_map_key=False)


class MqttService:
    """A service that knows only MQTT, on libraries that share no code with the agent's encoders."""

    def __init__(self, port, login, mesh="default", ca=None, host="127.0.0.1"):
        self.name = login["username"]
        self._prefix = f"edgesched/v1/{mesh}/"
        self._messages = queue.Queue()
        self.events = queue.Queue()
        self._client = client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, secrets.token_hex(8))
        client.username_pw_set(self.name, login["password"])
        if ca:
            client.tls_set(str(ca))
        client.reconnect_delay_set(0.1, 0.2)
        client.on_connect = self._on_connect
        client.on_subscribe = lambda *_: self.events.put("ready")
        client.on_disconnect = lambda *_: self.events.put("disconnected")
        client.on_message = lambda _, __, message: self._messages.put(message)
        client.connect(host, port)
        client.loop_start()
        self.first_event = self.events.get(timeout=30)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._client.disconnect()
        self._client.loop_stop()

    def _on_connect(self, client, _, __, reason, ___):
        if reason.is_failure:
            self.events.put(str(reason))
        else:
            client.socket().setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            client.subscribe(f"{self._prefix}results/{self.name}/#", 1)

    def await_event(self, name):
        while self.events.get(timeout=30) != name:
            pass

    def subscribe(self, topic):
        self._client.subscribe(self._prefix + topic, 1)

    def send(self, verb, payload, **options):
        payload = json.dumps(payload) if isinstance(payload, dict) else payload
        return self._client.publish(f"{self._prefix}{verb}/{self.name}", payload, 1, **options)

    def receive(self):
        """The last part of the topic, and the message."""
        message = self._messages.get(timeout=60)
        decode = json.loads if message.payload.startswith(b"{") else _unpack
        self.last_payload = message.payload
        return message.topic.rpartition("/")[2], decode(message.payload)

    def final(self):
        while (reply := self.receive())[1]["state"] in ("accepted", "running"):
            pass
        return reply

    def run(self, payload):
        self.send("submit", payload)
        return self.final()[1]
