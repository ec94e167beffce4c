"""What confinement adds: the same work from the operator and from a service, in turns, on one agent.

Usage: .venv/bin/python -m benchmarks.confinement (as root, to run an agent as each of two users)
"""

import statistics
import time
from typing import Any

import edgesched
from tests.support.confined_box import KERNEL, USER, new_box


def fill(size: int) -> dict[str, Any]:
    source, args = KERNEL % "#define VALUE 1", [edgesched.out(size, "int32")]
    return {"kernel": "fill", "source": source, "global_size": [size], "args": args, "durable": False}


WORK = {
    "a command": ({"argv": ["true"]}, 20),
    "a warm kernel": (fill(16), 1000),
    "a warm kernel with an output of 4 MiB": (fill(1 << 20), 30),
}


def elapsed_ms(mesh: edgesched.Mesh, task: dict[str, Any]) -> float:
    began = time.perf_counter()
    mesh.submit(task).result(100)
    return (time.perf_counter() - began) * 1000


def main() -> None:
    for user, uid in (("an ordinary user", USER), ("root", 0)):
        with new_box(uid) as box:
            for name, (task, rounds) in WORK.items():
                pairs = [(elapsed_ms(box.operator, task), elapsed_ms(box.red, task)) for _ in range(rounds)]
                plain, confined = (statistics.median(times) for times in zip(*pairs, strict=True))
                print(f"as {user}, {name}: {plain:.2f} ms, and {confined:.2f} ms confined")


if __name__ == "__main__":
    main()
