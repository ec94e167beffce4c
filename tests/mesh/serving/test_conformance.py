"""A sample of onnx's node cases, through the mesh. benchmarks/conformance.py runs them all."""

import random
from concurrent.futures import ThreadPoolExecutor

from tests.support.onnx_cases import check_deployed, passes_plainly, tensor_cases

MODULES = ["cast", "constant", "equal", "quantizelinear", "reducesum", "split", "string_concat", "topk"]
DTYPES = ["bfloat16", "float8_e4m3fn", "float8_e5m2fnuz", "int4", "uint2", "float16", "object", "bool"]


def arrays(case):
    return [array for side in case.runs[0] for array in side.values()]


TRAITS = [
    *(lambda case, dtype=dtype: dtype in case.dtypes for dtype in DTYPES),
    lambda case: not case.model.graph.input,
    lambda case: len(case.model.graph.output) > 1,
    lambda case: any(array.ndim == 0 for array in arrays(case)),
    lambda case: any(array.size == 0 for array in arrays(case)),
]


def test_a_sample_with_each_odd_type_passes(site, tmp_path):
    site.add("a")
    cases = [case for case in tensor_cases(MODULES) if passes_plainly(case)]
    draw = random.Random(0).choice
    sample = {case.name: case for case in (draw(list(filter(trait, cases))) for trait in TRAITS)}
    with site["a"].connect() as mesh, ThreadPoolExecutor(3) as pool:
        list(
            pool.map(
                lambda case: check_deployed(mesh, case, tmp_path, case.name[-63:].strip("_")), sample.values()
            )
        )
