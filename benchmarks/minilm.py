"""The real all-MiniLM-L6-v2 through each way in, against plain onnxruntime. It downloads the model.

Usage: .venv/bin/python -m benchmarks.minilm [--rounds 40]
"""

import argparse
import statistics
import tempfile
import time

import numpy as np

from examples import search
from tests.support import minilm
from tests.support.harness import Site


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=40)
    rounds = parser.parse_args().rounds
    path = minilm.download()
    plain = minilm.plain_onnxruntime(path)
    requests = [search.tokenise([note]) for note in search.NOTES]
    expected = [plain(inputs) for inputs in requests]
    with tempfile.TemporaryDirectory() as folder, Site(folder) as site:
        for name in "ab":
            site.add(name, *minilm.FLAGS)
        site.ready()
        with site["a"].connect() as mesh:
            mesh.deploy("minilm", path)
        print("One sentence a request; two agents, two replicas. Target: the outputs of plain onnxruntime.")
        print(f"{'':18}{'largest difference':>20}{'median round trip':>20}")
        with minilm.ways(site, "b") as ways:
            for name, way in ({"plain onnxruntime": plain} | ways).items():
                difference, times_ms = 0.0, []
                for inputs, wanted in list(zip(requests, expected, strict=True)) * rounds:
                    began = time.perf_counter()
                    output = way(inputs)
                    times_ms.append((time.perf_counter() - began) * 1000)
                    assert output.shape == wanted.shape
                    difference = np.maximum(difference, np.abs(output - wanted).max())
                print(f"{name:18}{difference:>20.2g}{statistics.median(times_ms):>17.2f} ms")


if __name__ == "__main__":
    main()
