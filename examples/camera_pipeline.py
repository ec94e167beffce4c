"""Follows a moving part through a camera's frames. Functions on the CPU overlap with kernels.

    develop (function) --> sobel (kernel) -----> locate (function)
                       \\-> histogram (kernel) -/

From the repository's root:

    edgesched agent --function develop=examples.camera_pipeline:develop \\
                    --function locate=examples.camera_pipeline:locate
    python examples/camera_pipeline.py
"""

import time
from collections import deque
from collections.abc import Iterator

import numpy as np

import edgesched

HEIGHT, WIDTH, PART = 480, 640, 40
FRAMES = 40


def camera() -> Iterator[np.ndarray]:
    """Made-up 10-bit sensor data: noise, and a bright square that crosses the picture."""
    random = np.random.default_rng(0)
    for number in range(FRAMES):
        raw = random.integers(60, 90, (HEIGHT, WIDTH), np.uint16)
        raw[200 : 200 + PART, 10 + 12 * number : 10 + 12 * number + PART] = 900
        yield raw


def develop(raw: np.ndarray) -> np.ndarray:
    return np.asarray(255 * (raw / 1023) ** (1 / 2.2), np.uint8)


def locate(edges: np.ndarray, counts: np.ndarray) -> dict[str, int]:
    rows, columns = np.nonzero(edges > edges.max() / 2)
    return {"x": round(columns.mean()), "y": round(rows.mean()), "bright_pixels": int(counts[200:].sum())}


def submit(mesh: edgesched.Mesh, raw: np.ndarray) -> list[edgesched.Task]:
    """The whole graph at once. Kept outputs stay where they are made; only the answer comes back."""
    grey = mesh.submit({"function": "develop", "args": [raw, {"mode": "out", "keep": True}]})
    image = f"{grey.id}/0"
    edges = mesh.kernel("sobel")(None, None, image, edgesched.out(raw.shape, "float32", keep=True))
    counts = mesh.kernel("histogram")(None, None, image, edgesched.out(256, "uint32"))
    found = mesh.submit({"function": "locate", "args": [{"ref": f"{edges.id}/0"}, {"ref": f"{counts.id}/0"}]})
    return [grey, edges, found]


def collect(mesh: edgesched.Mesh, tasks: list[edgesched.Task]) -> dict[str, int]:
    *kept, found = (task.result(timeout=120).outputs[0] for task in tasks)
    for ref in kept:
        mesh.delete(ref)
    return dict(found)


def follow(mesh: edgesched.Mesh, in_flight: int) -> Iterator[dict[str, int]]:
    window: deque[list[edgesched.Task]] = deque()
    for raw in camera():
        window.append(submit(mesh, raw))
        if len(window) == in_flight:
            yield collect(mesh, window.popleft())
    while window:
        yield collect(mesh, window.popleft())


def main() -> None:
    with edgesched.connect() as mesh:
        for number, found in enumerate(follow(mesh, in_flight=8)):  # this pass also builds the kernels
            if number % 13 == 0:
                print(f"frame {number}: {found}")
        for in_flight in (1, 8):
            began = time.perf_counter()
            count = len(list(follow(mesh, in_flight)))
            print(f"{in_flight} in flight: {count / (time.perf_counter() - began):.0f} frames a second")


if __name__ == "__main__":
    main()
