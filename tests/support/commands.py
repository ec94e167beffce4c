"""Real nodes in this process, with the test in the place of their coordinator."""

import asyncio
import contextlib
import itertools
import json
import socket
from types import SimpleNamespace

import uvloop
from msgspec.structs import replace

from edgesched._protocol.advert import Device, Profile
from edgesched._protocol.records import OPERATOR, Rules
from edgesched._protocol.wire import Assign, Demand, Finished, Holder, Launch, Source, Terms
from edgesched._spec.policy import Policy
from edgesched._spec.schema import parse_task
from edgesched_agent.capacity.local_device import LocalDevice
from edgesched_agent.config.settings import Settings
from edgesched_agent.daemon.listener import Dispatcher, Listener
from edgesched_agent.drivers.base import DriverContext
from edgesched_agent.node.local import LocalNode
from edgesched_agent.node.uplink import Uplink
from edgesched_agent.node.warnings import log_only
from edgesched_agent.runner.metering import NodeMeter
from edgesched_agent.runner.runner import Runner
from edgesched_agent.storage.blob_fetcher import BlobFetcher
from edgesched_agent.storage.blob_store import BlobStore
from edgesched_agent.storage.logs.archive import Logs
from edgesched_agent.storage.record_store import RecordStore
from tests.support.pool import confiner

WAIT_S = 30
_numbers = itertools.count(1)


class CommandNode:
    """One node, with what it told the coordinator and what its commands printed."""

    def __init__(self, folder, name, identity):
        self.socket = socket.create_server(("127.0.0.1", 0))
        self.holder = Holder(name, (f"127.0.0.1:{self.socket.getsockname()[1]}",))
        devices = [Device(f"{name}/{id}", id[:3], id[:3], 0) for id in ("cpu0", "gpu0", "gpu1", "gpu2")]
        profile = Profile(
            name=name,
            boot="b",
            started_at=0,
            version="",
            addresses=self.holder.addresses,
            mqtt_port=0,
            coordinates=False,
            cpus=64,
            memory_bytes=1 << 40,
            devices=tuple(devices),
        )
        (folder / name).mkdir(mode=0o700, exist_ok=True)
        settings = Settings(state_dir=folder / name, bind="127.0.0.1", functions={"eval": "builtins:eval"})
        local = [LocalDevice(one, selector=one.id[-1] if one.type == "gpu" else "") for one in devices]
        node, uplink, records = LocalNode(identity, profile), Uplink(), RecordStore(folder / name)
        store, logs = BlobStore(folder / name, settings.cache_bytes), Logs(folder / name, node)
        logs.open = self._open_log
        fetcher, meter = BlobFetcher(store, node.context, self.send), NodeMeter(profile, records, self.send)
        self.context = DriverContext(
            settings,
            node,
            uplink,
            records,
            store,
            fetcher,
            logs,
            router=None,
            confiner=confiner(folder / name),
        )
        self.runner = Runner(self.context, local, meter)
        self.finished, self.printed = {}, {}
        uplink.opened(self)
        uplink.welcomed((), by_another=True)
        roles = SimpleNamespace(leader=None)
        dispatcher = Dispatcher(
            name, uplink, None, store, fetcher.snapshots, logs, self.runner, None, roles, None, None, None
        )
        self.listening = asyncio.create_task(Listener(node, dispatcher.serve, log_only).run(self.socket))

    def send(self, message):
        if isinstance(message, Finished):
            assert message.attempt not in self.finished
            self.finished[message.attempt] = message

    async def round_trip(self):
        return 0.0

    def _open_log(self, assign, hold):
        streams = self.printed[assign.attempt] = {1: bytearray(), 2: bytearray()}
        return SimpleNamespace(
            write=lambda stream, data: streams[stream].extend(data), close=lambda: None, backlog=(), name=""
        )


class Attempt:
    def __init__(self, harness, nodes, task, checkpoints, gpus):
        self.number = next(_numbers)
        self._harness, self._nodes = harness, nodes
        self._task, self._checkpoints, self._gpus = task, checkpoints, gpus

    def assign(self, rank):
        node, task = self._nodes[rank], self._task
        members = tuple(one.holder for one in self._nodes)
        source = None
        if self._checkpoints and (packed := self._checkpoints[rank]):
            source = Source(packed.digest, packed.size_bytes, tuple(s.holder for s in self._harness.nodes))
        launch = Launch(rank, members, 2 if self._checkpoints else 1, source) if task.argv else None
        devices = [f"{node.holder.node}/{id}" for id in self._gpus or ["cpu0"]]
        demand = Demand(1 if self._gpus else 0, 0, 1, 0, others=tuple(devices[1:]))
        assign = Assign(
            self.number, OPERATOR, "lab", devices[0], demand, "p", task, {}, "lab", b"", 1, 1, launch=launch
        )
        self._harness.call(node.runner.assign, replace(assign, terms=Terms(protected_s=task.min_runtime_s)))

    def preempt(self, grace_s, **options):
        self._harness.call(lambda: self._nodes[0].runner.preempt(self.number, grace_s, **options))

    def stop(self):
        for node in self._nodes:
            self._harness.call(node.runner.stop, self.number)

    def text(self, stream=1, rank=0):
        return self._nodes[rank].printed[self.number][stream].decode()

    def first_line(self, rank=0):
        self._harness.until(lambda: "\n" in self.text(1, rank))
        return self.text(1, rank).splitlines()[0]

    def end(self, rank=0):
        return self._harness.until(lambda: self._nodes[rank].finished.get(self.number))


class CommandHarness:
    def __init__(self, folder, identity, loop):
        self._loop = loop
        self.nodes = [self.call(CommandNode, folder, name, identity) for name in "abc"]

    def call(self, function, *args):
        async def call():
            return function(*args)

        return self.wait(call())

    def wait(self, awaitable):
        return self._loop.run_until_complete(awaitable)

    def until(self, condition):
        async def poll():
            async with asyncio.timeout(WAIT_S):
                while not (value := condition()):
                    await asyncio.sleep(0.005)
            return value

        return self.wait(poll())

    def apply(self, **fields):
        for records in (node.context.records for node in self.nodes):
            self.call(records.merge, [records.registry.draft(Rules(Policy(**fields)), "a")])

    def start(self, script=None, *, on="a", ranks=None, checkpoints=(), gpus=(), **fields):
        """`on` names a node for each rank. Only `ranks` are assigned yet, if given."""
        fields |= {"argv": ["sh", "-c", script]} if script else {}
        nodes = [self.nodes["abc".index(name)] for name in on]
        attempt = Attempt(self, nodes, parse_task(json.dumps(fields).encode(), "t"), checkpoints, gpus)
        for rank in range(len(on)) if ranks is None else ranks:
            attempt.assign(rank)
        return attempt


@contextlib.contextmanager
def new_harness(folder, identity):
    errors = []
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        runner.get_loop().set_exception_handler(lambda _, context: errors.append(context))
        harness = CommandHarness(folder, identity, runner.get_loop())
        try:
            yield harness
        finally:
            for node in harness.nodes:
                harness.wait(node.runner.close())
    assert not errors
