"""The true costs, which no scheduler but HEFT is told. They are made up, in the range of real parts."""

import math
from dataclasses import dataclass

from edgesched._protocol.advert import Device, Profile

GIB = 1 << 30
REPROGRAM_MS = 1600.0


@dataclass(frozen=True)
class Model:
    name: str
    type: str
    launch_ms: float
    operations_per_ms: float
    warmup_ms: float  # a build, or a reprogramming
    bus_bytes_per_ms: float = math.inf


PI = Model("Pi", "cpu", 0.15, 2e6, 1200)
MINI = Model("Mini PC", "cpu", 0.06, 8e6, 500)
SERVER = Model("Server", "cpu", 0.05, 30e6, 300)
SMALL_GPU = Model("Small GPU", "gpu", 0.6, 80e6, 700, 3e6)
BIG_GPU = Model("Big GPU", "gpu", 0.4, 500e6, 400, 10e6)
BOARD = Model("Board", "fpga", 0.5, 100e6, REPROGRAM_MS, 5e6)


@dataclass(frozen=True)
class Routine:
    """A kernel: on n elements it does `operations` * n ** `power`."""

    name: str
    operations: float
    power: float = 1.0
    gpu_speed: float = 1.0  # how well it suits one
    board_speed: float = 0.0  # 0: it has no image

    def runs_on(self, model):
        return model.type != "fpga" or self.board_speed > 0

    def run_ms(self, model, elements):
        speed = {"cpu": 1.0, "gpu": self.gpu_speed, "fpga": self.board_speed}[model.type]
        return model.launch_ms + self.operations * elements**self.power / (model.operations_per_ms * speed)


CONVOLVE = Routine("convolve", 400, board_speed=1.5)
FILTER = Routine("filter", 1000, gpu_speed=0.5, board_speed=4.0)
MULTIPLY = Routine("multiply", 2, power=1.5)
BRANCHY = Routine("branchy", 200, gpu_speed=0.03)
ROUTINES = (CONVOLVE, FILTER, MULTIPLY, BRANCHY)
# HEFT has no notion of reprogramming, so of the kernels in graphs only one has an image.
BLUR = Routine("blur", CONVOLVE.operations)
GRAPH_ROUTINES = (BLUR, FILTER, MULTIPLY, BRANCHY)


@dataclass(frozen=True)
class Box:
    """A node, and its port on the site's switch."""

    name: str
    models: tuple[Model, ...]
    bytes_per_ms: float = 110_000
    delay_ms: float = 0.15

    def devices(self):
        for index, model in enumerate(self.models):
            number = sum(other.type == model.type for other in self.models[:index])
            device_id, on_host = f"{self.name}/{model.type}{number}", model.type == "cpu"
            board = "modelled" if model.type == "fpga" else ""
            yield Device(device_id, model.type, model.name, 8 * GIB, 2 * GIB, True, on_host, board), model

    def profile(self):
        devices = tuple(device for device, _ in self.devices())
        return Profile(
            name=self.name,
            boot=self.name,
            started_at=0,
            version="0",
            addresses=(f"{self.name}:1",),
            mqtt_port=1,
            coordinates=True,
            cpus=4,
            memory_bytes=16 * GIB,
            devices=devices,
        )


_FAST = {"bytes_per_ms": 1_100_000, "delay_ms": 0.05}
_WIRELESS = {"bytes_per_ms": 12_000, "delay_ms": 2.0}
# The coordinator and the client are on the first node.
MIXES = {
    "shop": (Box("a", (MINI,)), Box("b", (PI,)), Box("c", (PI,)), Box("d", (SERVER, BIG_GPU))),
    "factory": (
        Box("a", (SERVER, BOARD)),
        Box("b", (PI,)),
        Box("c", (PI,), **_WIRELESS),
        Box("d", (PI, SMALL_GPU)),
        Box("e", (MINI, BIG_GPU)),
    ),
    "rack": (
        Box("a", (SERVER,), **_FAST),
        Box("b", (SERVER, BIG_GPU, BIG_GPU), **_FAST),
        Box("c", (SERVER, BOARD, BOARD), **_FAST),
    ),
    "desk": (Box("a", (MINI, SMALL_GPU)), Box("b", (MINI,))),
}
