"""One node's replicas, with real workers and no coordinator."""

import asyncio
import hashlib
import os
import socket
from pathlib import Path

import numpy as np
import psutil
import pytest
import uvloop
from msgspec.structs import replace

from edgesched._protocol.advert import Device
from edgesched._protocol.wire import Demand, Host, Infer, Inference, Inferred, Ready, Source, Withdraw
from edgesched._spec.models import ModelFile, Tensor, Version
from edgesched._spec.task import program_key
from edgesched._transport.link import Link
from edgesched_agent.capacity.local_device import LocalDevice
from edgesched_agent.child.job import Job
from edgesched_agent.drivers.loader import driver_class
from edgesched_agent.serving import replicas, server, worker
from edgesched_agent.serving.caller_connection import serve_caller
from edgesched_agent.serving.replicas import Replicas
from edgesched_agent.storage.blob_fetcher import BlobFetcher
from edgesched_agent.storage.blob_store import BlobStore
from edgesched_agent.workers import inference_priority
from edgesched_agent.workers.pool import WorkerPool
from edgesched_coordinator.node import replicas as core
from edgesched_coordinator.state.capacity import Reservations
from tests.support import models
from tests.support.devices.gpu_runtime import GpuRuntime
from tests.support.pool import call
from tests.support.scheduler import profile_of

DEVICES = [LocalDevice(Device(f"a/{kind}0", kind, kind, 0)) for kind in ("cpu", "gpu")]
COMMAND = Demand(0.5, 0, 0, 0, exclusive=True)
FUNCTIONS = {"obey": "tests.support.user_code.obedient_worker:obey", "pid": "os:getpid"}


async def until(condition):
    async with asyncio.timeout(60):
        while not (value := condition()):
            await asyncio.sleep(0.005)
    return value


class Box:
    def __init__(self, folder):
        self.folder, self.sent, self.evicted = folder, [], []
        self.charged = set()
        self.account = Reservations(replace(profile_of("a"), devices=tuple(one.device for one in DEVICES)))
        self.store = BlobStore(folder, 1 << 30)
        self.pool = WorkerPool(DEVICES, FUNCTIONS, self.store.spool, driver_class, lambda: None)
        parts = (self.store, BlobFetcher(self.store, None, None), self.pool.priority)
        self.replicas = Replicas(
            DEVICES, FUNCTIONS, *parts, self.account, self.make_room, self.on_served, self.sent.append
        )

    def on_served(self, request, *_):
        self.charged.add(request.service)

    async def make_room(self, device):
        self.evicted.append((device, self.account.device_bytes(device), len(workers())))

    async def host(self, graph=None, device="a/cpu0"):
        graph = graph or models.scaler(self.folder / "m" / "m.onnx", 2)
        files = []
        for path in (graph, *(path for path in graph.parent.iterdir() if path != graph)):
            content = path.read_bytes()
            files.append(ModelFile(path.name, hashlib.sha256(content).hexdigest(), len(content)))
            await self.store.adopt(path, files[-1].digest)
        sources = tuple(Source(file.digest, file.size_bytes, ()) for file in files)
        version = Version(token="t", number=3, files=tuple(files), pre="obey")
        self.replicas.host(Host("r", "m", version, device, sources))
        return await self.settled()

    async def settled(self):
        await until(lambda: self.sent[-1].replicas[0].state != "loading")
        return self.sent[-1].replicas[0]

    def ask(self, what, budget_ms=None):
        """Bytes go to `obey`."""
        answer = asyncio.get_running_loop().create_future()
        if isinstance(what, bytes):
            request = Infer(0, "r", budget_ms, raw=what)
        else:
            request = Infer(0, "r", budget_ms, (Tensor("x", "float32", what.shape, what.tobytes()),))
        self.replicas.submit(request, "b", answer.set_result)
        assert not answer.done()
        return answer

    def task(self, device="a/cpu0"):
        outcome, task = asyncio.get_running_loop().create_future(), call("pid")
        self.pool.run(Job(task, program_key(task), {}), device, "lab", outcome.set_result)
        return outcome


@pytest.fixture
def on_box(tmp_path, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[3])

    async def run(story):
        errors = []
        asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context))
        box = Box(tmp_path)
        try:
            await asyncio.wait_for(story(box), 100)
        finally:
            await box.replicas.close()
            await box.pool.close()
        assert not (errors or workers() or list(box.store.spool.iterdir()))

    return lambda story: uvloop.run(run(story))


@pytest.fixture
def cuda(tmp_path, monkeypatch):
    runtime = GpuRuntime(tmp_path / "runtime", "CUDA")
    monkeypatch.setenv("PYTHONPATH", str(runtime.folder))
    monkeypatch.setattr(replicas, "find_providers", lambda: ("CUDA", "CPU"))
    return runtime


def workers():
    def is_replica(child):
        try:
            return any("serving.runtime" in word for word in child.cmdline())
        except psutil.Error:
            return False

    return {child for child in psutil.Process().children() if is_replica(child)}


def row(value):
    return np.full((1, 4), value, np.float32)


def codes(answers):
    return [answer.failure and answer.failure.code for answer in answers]


def test_a_replica_serves_reports_and_retires(on_box, monkeypatch):
    monkeypatch.setattr(core, "IDLE_S", 0.2)

    async def story(box):
        before = int((await box.task()).outputs[0].data)
        graph = models.scaler(box.folder / "m" / "m.onnx", 2, save_as_external_data=True, size_threshold=0)
        replica = await box.host(graph)
        assert (replica.state, replica.provider, replica.threads) == ("ready", "CPU", 2)
        answer = await box.ask(row(4))
        assert (answer.version, answer.outputs[0].data) == (3, row(8).tobytes())
        bad = [box.ask(row(1), 0), box.ask(row(1), float("nan")), box.ask(np.ones(3, np.float32))]
        assert codes(await asyncio.gather(*bad)) == ["deadline_missed", "invalid", "invalid"]

        pids = {int(outcome.outputs[0].data) for outcome in await asyncio.gather(box.task(), box.task())}
        assert before in pids
        assert [os.sched_getscheduler(pid) for pid in pids] == [os.SCHED_IDLE] * 2
        assert [os.sched_getscheduler(one.pid) for one in workers()] == [os.sched_getscheduler(0)]
        if Path("/proc/self/autogroup").exists():
            await until(lambda: all("nice 10" in Path(f"/proc/{pid}/autogroup").read_text() for pid in pids))

        def total(count):
            return sum(count(one) for message in box.sent for one in message.traffic)

        await until(lambda: total(lambda one: one.callers["b"]) == 3)
        assert total(lambda one: one.answered) == total(lambda one: one.missed) == 1
        queued = [box.ask(b"0.3"), box.ask(row(1))]
        box.replicas.retire("r")
        assert box.sent[-1].replicas == ()
        assert codes(await asyncio.gather(*queued, box.ask(row(1)))) == [None] * 3
        await until(lambda: not (workers() or box.pool.priority.hosting_cpus))
        assert codes([await box.ask(row(1))]) == ["lost"]
        assert os.sched_getscheduler(int((await box.task()).outputs[0].data)) == os.sched_getscheduler(0)

    on_box(story)


def test_a_dead_or_hung_worker_is_replaced_until_it_has_died_too_often(on_box, monkeypatch):
    monkeypatch.setattr(server, "HUNG_S", 0.1)

    async def story(box):
        await box.host()
        for _ in range(5):
            await box.ask(b"00")
        hung, waiting = await asyncio.gather(box.ask(b"99", 500), box.ask(row(1)))
        assert codes([hung, waiting]) == ["timeout", "lost"]
        for _ in range(core.DEATHS - 1):
            assert box.sent[-1].replicas[0].state == "loading"
            assert (await box.settled()).state == "ready"
            assert codes(await asyncio.gather(box.ask(b"die"), box.ask(row(1)))) == ["crashed", "lost"]
        replica = await box.settled()
        assert (replica.state, replica.failure.code) == ("failed", "crashed")

    on_box(story)


def test_a_model_that_is_corrupt_fails_with_the_reason(on_box):
    async def story(box):
        (box.folder / "m").mkdir()
        (box.folder / "m" / "m.onnx").write_bytes(b"not a model")
        replica = await box.host(box.folder / "m" / "m.onnx")
        assert replica.state == "failed"
        assert replica.failure.code != "crashed"
        assert not box.pool.priority.hosting_cpus

    on_box(story)


def test_loading_has_a_time_limit(on_box, monkeypatch):
    monkeypatch.setattr(worker, "LOAD_S", 0.001)

    async def story(box):
        assert (await box.host()).failure.message == "the model did not load within 0.001 s"

    on_box(story)


def test_a_warm_up_that_hangs_is_left_out(on_box, monkeypatch):
    monkeypatch.setattr(worker, "WARM_UP_S", 0.001)

    async def story(box):
        replica = await box.host(models.heavy(box.folder / "m" / "m.onnx", 1000))
        assert (replica.state, replica.run_ms) == ("ready", None)

    on_box(story)


def test_a_replica_is_seen_to_recover_though_it_refuses_everything(on_box):
    async def story(box):
        await box.host()
        await box.ask(b"0.0")
        for _ in range(2):
            await box.ask(b"0.2")
        assert codes([await box.ask(b"0.0", 100)]) == ["deadline_missed"]
        while (await box.ask(b"0.0", 100)).failure:
            await asyncio.sleep(0.01)

    on_box(story)


def test_threads_follow_the_free_cores_and_no_request_notices(on_box, monkeypatch):
    monkeypatch.setattr(core, "RETHREAD_S", 0.1)

    async def story(box):
        await box.host()
        (old,), ready_from, box.account.cpus = workers(), len(box.sent), 1
        while old.is_running():
            answers = await asyncio.gather(*(box.ask(row(value)) for value in range(8)))
            assert [one.outputs[0].data for one in answers] == [row(2 * n).tobytes() for n in range(8)]
            await asyncio.sleep(0.005)
        assert {message.replicas[0].state for message in box.sent[ready_from:]} == {"ready"}
        assert box.sent[-1].replicas[0].threads == 1

    on_box(story)


def test_a_replica_holds_its_gpu_from_before_it_loads_until_its_worker_has_ended(on_box, cuda, monkeypatch):
    monkeypatch.setattr(core, "IDLE_S", 0.1)

    async def story(box):
        await box.host(device="a/gpu0")
        device, reserved_bytes, running = box.evicted[0]
        assert (device, running) == ("a/gpu0", 0) and reserved_bytes >= 256 << 20
        (process,) = workers()
        assert box.sent[-1].holds["r"].memory_bytes == pytest.approx(process.memory_info().rss, rel=0.2)
        box.replicas.retire("r")
        assert box.sent[-1].holds["r"].stopping and not box.account.fits("a/gpu0", COMMAND)
        await until(lambda: not box.sent[-1].holds)
        assert box.account.fits("a/gpu0", COMMAND) and not workers()

    on_box(story)


def test_a_replica_that_is_refused_or_fails_holds_nothing(on_box, cuda):
    async def story(box):
        box.account.take("a/gpu0", COMMAND)
        assert (await box.host(device="a/gpu0")).refused and not (cuda.sessions() or box.sent[-1].holds)
        box.replicas.retire("r")
        await until(lambda: box.replicas.is_empty)
        box.account.release("a/gpu0", COMMAND)
        cuda.behave(CUDA="old_driver")
        report = await box.host(device="a/gpu0")
        assert report.state == "failed" and not (report.refused or box.sent[-1].holds)
        assert box.account.fits("a/gpu0", COMMAND)

    on_box(story)


def test_a_gpus_replica_keeps_its_worker_when_the_free_cores_change(on_box, cuda, monkeypatch):
    monkeypatch.setattr(core, "RETHREAD_S", 0.01)

    async def story(box):
        await box.host(device="a/gpu0")
        before, box.account.cpus = workers(), 1
        assert codes([await box.ask(b"0.3")]) == [None]
        assert workers() == before and len(cuda.sessions()) == 1

    on_box(story)


@pytest.mark.parametrize(
    ("crashing", "outcome"),
    [
        (["Tensorrt"], ("ready", "CUDA", True)),
        (["Tensorrt", "CUDA"], ("failed", "CUDA fails where the CPU does not", False)),
        (["Tensorrt", "CPU"], ("ready", "TensorRT", False)),  # so the made-up inputs are at fault
    ],
)
def test_a_provider_whose_warm_up_crashes_is_dropped_unless_the_cpus_does_too(
    on_box, cuda, monkeypatch, crashing, outcome
):
    monkeypatch.setattr(replicas, "find_providers", lambda: ("TensorRT", "CUDA", "CPU"))
    cuda.behave(**{"Tensorrt": None} | dict.fromkeys(crashing, "crashes"))

    async def story(box):
        replica = await box.host(device="a/gpu0")
        told = replica.failure.message.partition(":")[0] if replica.failure else replica.provider
        assert (replica.state, told, replica.run_ms is not None) == outcome

    on_box(story)


def test_a_task_on_a_gpu_waits_for_requests_but_not_for_ever(on_box, cuda, monkeypatch):
    async def story(box):
        await asyncio.gather(box.host(device="a/gpu0"), box.task("a/gpu0"))
        monkeypatch.setattr(inference_priority, "LAUNCH_WAIT_S", 60)
        answers = asyncio.gather(box.ask(b"0.1"), box.ask(b"0.1"))
        assert (await box.task("a/gpu0")).failure is None
        assert answers.done()
        monkeypatch.setattr(inference_priority, "LAUNCH_WAIT_S", 0.05)
        answer = box.ask(b"99")
        assert (await box.task("a/gpu0")).failure is None
        assert not answer.done()

    on_box(story)


def test_a_link_withdraws_names_its_service_and_is_not_read_while_it_does_not_read(on_box):
    async def story(box):
        await box.host()
        connect = asyncio.get_running_loop().create_connection
        ours, theirs = [(await connect(Link, sock=end))[1] for end in socket.socketpair()]
        serving = asyncio.create_task(serve_caller(theirs, Inference(None), box.replicas, "cam"))
        await ours.expect(Ready)
        for number in range(3):
            ours.send(Infer(number, "r", None, raw=b"0.05", service="another"))
        ours.send(Withdraw(1))
        assert [(await ours.expect(Inferred)).number for _ in range(2)] == [0, 2]

        theirs.pause_writing()
        ours.send(Infer(3, "r", None, raw=b"0.05"))
        ours.send(Infer(4, "unknown", None, raw=b"0"))  # once read, it is answered at once
        assert (await ours.expect(Inferred)).number == 3
        theirs.resume_writing()
        assert (await ours.expect(Inferred)).failure.code == "lost"

        busy = box.ask(b"0.5")
        ours.send(Infer(6, "r", None, raw=b"die"))
        await ours.round_trip()
        ours.close()
        await serving
        assert codes([await busy, await box.ask(b"0")]) == [None, None]
        box.replicas.retire("r")
        assert box.charged == {"cam", ""}

    on_box(story)
