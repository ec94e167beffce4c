"""Of onnx's node cases on tensors that plain onnxruntime passes, the share that passes through the mesh.

Each case is deployed, which starts a process, so all of them take many minutes.
Usage: .venv/bin/python -m benchmarks.conformance [--sample N] [--direct]
"""

import argparse
import contextlib
import os
import random
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx
from msgspec import msgpack

from edgesched_agent.serving.messages import Ran, Run
from edgesched_agent.serving.runtime.answers import Answerer
from edgesched_agent.serving.runtime.raw import RawCodec
from edgesched_agent.serving.runtime.session import Session
from edgesched_agent.serving.runtime.warm_up import warm_up
from tests.support.harness import Site
from tests.support.onnx_cases import Case, check, check_deployed, passes_plainly, tensor_cases
from tests.support.replica_worker import load_of, values_of, work_of

TARGET = 0.99
AT_ONCE = min(8, (os.cpu_count() or 1) + 1)
Check = Callable[[Case], None]


@contextlib.contextmanager
def through_mesh(folder: Path) -> Iterator[Check]:
    with Site(folder / "site") as site, site.start("a", "b")["b"].connect() as mesh:
        yield lambda case: check_deployed(mesh, case, folder, f"case-{threading.get_native_id()}")


def check_directly(case: Case, folder: Path) -> None:
    onnx.save(case.model, path := folder / "case.onnx")
    session = Session(load_of(path), "CPU")
    warm_up(session)
    answerer = Answerer(session, RawCodec(load_of(path)))

    def infer(inputs: dict) -> dict:
        ran = answerer.answer(msgpack.decode(msgpack.encode(Run((work_of(inputs),))), type=Run))
        return values_of(msgpack.decode(msgpack.encode(ran), type=Ran).results[0])

    check(case, infer)


def count_passes(cases: list[Case], check_one: Check, at_once: int) -> int:
    def passes(case: Case) -> bool:
        try:
            check_one(case)
        except Exception as error:  # noqa: BLE001
            print(f"  failed: {case.name}: {' '.join(str(error).split())[:300]}", flush=True)
            return False
        return True

    passed = 0
    with ThreadPoolExecutor(at_once) as pool:
        for count, has_passed in enumerate(pool.map(passes, cases), 1):
            passed += has_passed
            if count % 200 == 0:
                print(f"  {passed} of {count} so far", flush=True)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", type=int, metavar="N", help="only this many, drawn with a fixed seed")
    parser.add_argument("--direct", action="store_true", help="on the worker's code alone, in this process")
    args = parser.parse_args()
    every = tensor_cases()
    cases = [case for case in every if passes_plainly(case)]
    print(f"{len(every):,} cases have only tensors; plain onnxruntime passes {len(cases):,}", flush=True)
    if args.sample:
        cases = random.Random(0).sample(cases, min(args.sample, len(cases)))
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        if args.direct:
            passed = count_passes(cases, lambda case: check_directly(case, Path(folder)), 1)
        else:
            with through_mesh(Path(folder)) as check_one:
                passed = count_passes(cases, check_one, AT_ONCE)
    share, way = passed / len(cases), "on the worker alone" if args.direct else "through the mesh"
    print(f"{passed:,} of {len(cases):,} pass {way}: {share:.2%} (target: {TARGET:.0%})")
    print(f"took {time.monotonic() - started:.0f} s")
    sys.exit(share < TARGET)


if __name__ == "__main__":
    main()
