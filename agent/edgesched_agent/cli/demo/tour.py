"""The demo's steps. It uses the mesh as any program would, through the SDK."""

import asyncio
import time

import msgspec
import numpy as np
from rich.text import Text

import edgesched
from edgesched._protocol.views import Explanation, StatusView
from edgesched._text import size_text
from edgesched_agent.cli import terminal
from edgesched_agent.cli.demo import picture
from edgesched_agent.cli.demo.agents import Agents, running_agents
from edgesched_agent.cli.views.explanation import explanation_lines
from edgesched_agent.cli.views.status import status_lines
from edgesched_agent.config.exits import Failed
from edgesched_agent.config.quantities import ms_text

_NAMES = ("alpha", "bravo", "charlie")
_LIMIT_S = 90.0  # for a slow board with a cold disk
_NO_DRIVER = """no OpenCL driver was found, and the demo runs an OpenCL kernel. PoCL is one for any CPU:
  Debian, Ubuntu:  sudo apt install pocl-opencl-icd
  Fedora:          sudo dnf install pocl
  conda:           conda install -c conda-forge pocl"""


async def tour() -> None:
    started = time.monotonic()
    _heading("1. Start three agents on loopback, with a token and no addresses")
    async with running_agents(_NAMES) as agents:
        try:
            async with asyncio.timeout(_LIMIT_S):
                status = await _formed(agents)
                if not any(device.opencl for node in status.nodes for device in node.devices):
                    raise Failed(_NO_DRIVER)
                _tell(f"They found each other by mDNS and elected {status.coordinator} in {_since(started)}.")
                holder = next(name for name in _NAMES if name != status.coordinator)
                async with edgesched.connect_async(state_dir=agents.state_dir(holder)) as mesh:
                    await _work(mesh, agents, holder)
        except TimeoutError:
            raise Failed(f"the demo did not finish in {_LIMIT_S:g} s\n{agents.logs()}") from None
    terminal.show(
        [Text(), Text(f"Done in {_since(started)}. The agents and their files are gone.", "bold green")]
    )
    _tell("For a real mesh, run `edgesched agent` on one box. It says how to join the others.")


async def _formed(agents: Agents) -> StatusView:
    while True:
        agents.check()
        try:
            async with edgesched.connect_async(state_dir=agents.state_dir(_NAMES[0]), timeout=1) as mesh:
                status = await _status(mesh)
        except edgesched.Unreachable:
            pass  # not up yet; the caller bounds the wait
        else:
            if sum(node.state == "ready" for node in status.nodes) == len(_NAMES):
                return status
        await asyncio.sleep(0.1)


async def _work(mesh: edgesched.AsyncMesh, agents: Agents, holder: str) -> None:
    image = picture.make_image()
    _heading(f"2. Store an image on {holder}, and find its edges with the kernel conv2d", gap=True)
    ref = await mesh.put(image, node=holder)
    result, edges = await _filter(mesh, ref, image, "edges")
    terminal.show(map(Text, picture.side_by_side(image, edges)))
    _tell(
        f"{image.shape[1]} x {image.shape[0]} pixels ({size_text(image.nbytes)}) on {result.device}: "
        f"warm-up {ms_text(result.timings_ms['warmup'])}, run {ms_text(result.timings_ms['run'])}. "
        "The result matches numpy."
    )

    _heading("3. edgesched status", gap=True)
    status = await _status(mesh)
    terminal.show(status_lines(status))

    _heading(f"4. edgesched explain {result.id}", gap=True)
    terminal.show(explanation_lines(msgspec.convert(await mesh.explain(result.id), Explanation)))

    _heading(f"5. Kill the coordinator, {status.coordinator}, with SIGKILL, and run it again", gap=True)
    killed = time.monotonic()
    await agents.kill(status.coordinator)
    result, _ = await _filter(mesh, ref, image, "edges-again")
    took = _since(killed)
    _tell(
        f"{(await _status(mesh)).coordinator} took over. The result came from {result.device} "
        f"{took} after the kill, and matches numpy."
    )


async def _filter(
    mesh: edgesched.AsyncMesh, ref: str, image: picture.Image, task_id: str
) -> tuple[edgesched.Result, picture.Image]:
    weights = picture.EDGE_FILTER
    sizes = map(np.int32, (*image.shape, *weights.shape))
    conv2d = mesh.kernel("conv2d", id=task_id)
    # Kept, so that only the image's whereabouts decide the placement, and not this client's.
    task = await conv2d(None, None, ref, weights, edgesched.out(image.shape, "float32", keep=True), *sizes)
    result = await task.result()
    edges = await mesh.get(result.outputs[0])
    if not np.allclose(edges, picture.filtered_by_numpy(image, weights), atol=1e-4):
        raise Failed(f"the result from {result.device} differs from numpy's")
    return result, edges


async def _status(mesh: edgesched.AsyncMesh) -> StatusView:
    return msgspec.convert(await mesh.status(), StatusView)


def _heading(title: str, gap: bool = False) -> None:
    terminal.show([Text()] * gap + terminal.prose(Text(title, "bold cyan")))


def _tell(sentence: str) -> None:
    terminal.show(terminal.prose(terminal.plain(sentence)))


def _since(start: float) -> str:
    return f"{time.monotonic() - start:.2f} s"
