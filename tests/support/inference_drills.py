"""Faults dealt to replicas under load. A test runs this small, and benchmarks/routing.py at full size."""

import http.client
import json
import os
import signal
import threading
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import psutil

from tests.support import models
from tests.support.harness import is_gone, wait_for

FACTORS = {1: 2.0, 2: 3.0}  # by version
RUN_MS, SLOWER = 5.0, 5
FUNCTIONS = [f"--function={name}=tests.support.inference_drills:{name}" for name in ("paced", "packed")]


def paced(raw):
    """A `pre` that takes RUN_MS, or SLOWER times that while its node's SLOW_FILE exists."""
    slow_file = os.environ.get("SLOW_FILE")
    time.sleep(RUN_MS / 1000 * (SLOWER if slow_file and Path(slow_file).exists() else 1))
    return {"x": np.frombuffer(raw, np.float32).reshape(-1, 4)}


def packed(outputs):
    return outputs["y"].tobytes()


def replica_workers(agent):
    children = psutil.Process(agent.process.pid).children(recursive=True)
    return [child for child in children if "serving.runtime" in " ".join(_command_line(child))]


def _command_line(process):
    try:
        return process.cmdline()
    except psutil.NoSuchProcess:
        return []


def sdk_caller(mesh, deadline_ms):
    model = mesh.model("scale")

    def ask(row):
        outputs = model.infer({"x": np.array([row], np.float32)}, deadline_ms=deadline_ms)
        return outputs.version, outputs["y"][0].tolist()

    return ask


def http_caller(port, password, deadline_ms):
    def ask(row):
        body = {
            "inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 4], "data": row}],
            "parameters": {"deadline_ms": deadline_ms},
        }
        headers = {"Authorization": f"Bearer {password}", "Content-Type": "application/json"}
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
        try:
            connection.request("POST", "/v2/models/scale/infer", json.dumps(body), headers)
            response = connection.getresponse()
            reply = json.loads(response.read())
        finally:
            connection.close()
        assert response.status == 200, reply
        return int(reply["model_version"]), reply["outputs"][0]["data"]

    return ask


class Load:
    """Each caller asks at a steady pace, on a thread of its own, and checks every answer."""

    def __init__(self, callers, per_s):
        self.phase = "before"
        self.versions = {1}  # that a new request may be answered by
        self.failures = []
        self.times_ms = defaultdict(list)  # by phase and kind of caller
        self._counts = [0] * len(callers)
        self._stop = threading.Event()
        self._threads = [
            threading.Thread(target=self._run, args=(index, kind, ask, len(callers) / per_s))
            for index, (kind, ask) in enumerate(callers)
        ]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        for thread in self._threads:
            thread.join()

    def go_on(self, requests):
        """Returns once each caller has made this many more."""
        goals = [count + requests for count in self._counts]
        wait_for(lambda: all(map(int.__ge__, self._counts, goals)), "the callers to go on", 60)

    def _run(self, index, kind, ask, every_s):
        began = time.monotonic()
        while not self._stop.wait(began + every_s - time.monotonic()):
            row, phase, allowed = [index, self._counts[index], 1, -1], self.phase, self.versions
            began = time.monotonic()
            try:
                version, answer = ask(row)
                assert answer == [FACTORS[version] * value for value in row], (version, row, answer)
                assert version in allowed | self.versions, f"version {version} still answers"
            except Exception as error:  # noqa: BLE001 - the drill reports them all
                self.failures.append(f"{phase}, {kind}: {error!r}")
            self.times_ms[phase, kind].append(1000 * (time.monotonic() - began))
            self._counts[index] += 1


class ReplicaFaults:
    """`a` coordinates at first, `b` and `c` host the replicas, and `proxy` serves HTTP and is left alone."""

    def __init__(self, site):
        self.site = site
        site.add("a")
        for name in "bc":
            site.add(name, "--label=hosts=yes")
        site.add("proxy", "--no-coordinate", "--http-port=0")
        status = site.ready()
        assert status["coordinator"] == "a"
        self._port = next(node["http_port"] for node in status["nodes"] if node["name"] == "proxy")
        self._password = site["proxy"].add_service("camera")["password"]

    def run(self, deadline_ms, per_s, between):
        """Returns the load, with its failures and times. Each caller asks `between` times between faults."""
        with self.site["proxy"].connect() as self._mesh, self.site["proxy"].connect() as caller:
            self._deploy(1)
            sdk, web = sdk_caller(caller, deadline_ms), http_caller(self._port, self._password, deadline_ms)
            with Load([("SDK", sdk), ("HTTP", web)] * 2, per_s) as self._load:
                self._load.go_on(between)
                for phase, upset in self._faults().items():
                    self._load.phase = phase
                    upset()
                    self._load.go_on(between)
        return self._load

    def _faults(self):
        return {
            "kill each worker": self._kill_workers,
            "redeploy": lambda: self._switch(2, lambda: self._deploy(2)),
            "roll back": lambda: self._switch(1, self._roll_back),
            "kill a replica's agent": lambda: self._strike("b", signal.SIGKILL),
            "freeze a replica's agent": lambda: self._strike("c", signal.SIGSTOP),
            "kill the coordinator": lambda: self._strike("a", signal.SIGKILL),
            "kill a coordinator with a replica": self._kill_hosting_coordinator,
        }

    def _deploy(self, version):
        path = models.scaler(self.site.folder / f"v{version}.onnx", FACTORS[version])
        self._mesh.deploy("scale", path, needs={"labels": {"hosts": "yes"}})

    def _roll_back(self):
        done = self.site["proxy"].cli("model", "rollback", "scale")
        assert done.returncode == 0, done.stderr

    def _switch(self, version, change):
        self._load.versions = set(FACTORS)
        change()
        self._load.versions = {version}

    def _hosts(self):
        listed = self._mesh.status()["models"]
        return {one["node"] for model in listed for one in model["replicas"] if one["state"] == "ready"}

    def _whole(self):
        wait_for(lambda: self._hosts() == {"b", "c"}, "both replicas to be ready", 60)

    def _kill_workers(self):
        """One after the other, so that one of them is the one in use."""
        for name in "bc":
            self._kill_worker(self.site[name])

    def _kill_worker(self, agent):
        (worker,) = replica_workers(agent)
        worker.kill()
        wait_for(lambda: is_gone(worker) and replica_workers(agent), "another worker")
        self._load.go_on(5)
        self._whole()

    def _strike(self, name, number):
        self.site[name].process.send_signal(number)
        wait_for(lambda: self._state(name) == "down", f"{name} to be missed")
        self.site[name].kill()
        self.site[name].start()
        wait_for(lambda: self._state(name) == "ready", f"{name} to return")
        self._whole()

    def _state(self, name):
        return next((node["state"] for node in self._mesh.status()["nodes"] if node["name"] == name), None)

    def _kill_hosting_coordinator(self):
        name = self._mesh.status()["coordinator"]
        assert name in self._hosts()
        self.site[name].kill()
        wait_for(lambda: self._mesh.status()["coordinator"] != name, "another coordinator")
