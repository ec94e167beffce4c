"""A warm worker gives the answer that a new one would."""

import os

import numpy as np
import pytest
from msgspec.structs import replace

from edgesched._spec.task import Arg, program_key
from edgesched_agent.child.job import Job, Residence
from edgesched_agent.drivers.opencl.headers import Headers
from tests.support.devices.built_kernels import job_for, run_job
from tests.support.pool import decode, kernel, out

BODY = "\n__kernel void k(__global int *o) { o[0] = GAIN; }"
MANIFEST = """
format = 1
name = "k"
arrays = [{ name = "o", mode = "out", dtype = "int32", shape = [1] }]
variants = [{ source = "k.cl", single_work_item = true }]
"""


def set_gain(path, gain):
    """An edit that keeps the file's size and its time."""
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#define GAIN {gain}\n")
    os.utime(path, (0, 0))


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ('#include "{}/gain.h"', ""),
        ("#include <gain.h>", "-I {}"),
        ('\ufeff # /* a */ inc\\\r\nlude"gain.h"', '-DA=1 -I"{}"'),
        ('char *s = "\\"/*";\n#include "gain.h" // */', "-I{}"),
        ('#include "inner/outer.h"', "-I{}"),
        ("#if __has_include(<gain.h>)\n#endif", "-I{}"),
        ('#if A\n#define H "no.h"\n#else\n#define H <gain.h>\n#endif\n#include H', "-I{}"),
        ("#include H", '-I{} -D H="gain.h"'),
        ('#define INNER "inner/outer.h"\n#include INNER', "-I{}"),
        ("", "-include {}/gain.h"),
        ("", "-isystem {} -imacros gain.h"),
    ],
)
def test_each_way_to_name_a_header_is_watched(tmp_path, source, options):
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/outer.h").write_text('#include "../inner/outer.h"\n#include "../gain.h"')
    digests = set()
    for gain in (1, 2):  # it appears, and then it changes
        headers = Headers(source.format(tmp_path), [options.format(tmp_path)])
        assert not headers.have_changed()
        set_gain(tmp_path / "gain.h", gain)
        assert headers.have_changed()
        digests.add(headers.digest())
    assert len(digests) == 2


@pytest.mark.parametrize(
    "definition", ["", "#define H OTHER", "#define H(name) #name", '#define H "a.h"\n#define H STRING(b.h)']
)
def test_a_header_whose_name_is_computed_always_counts_as_changed(definition):
    assert Headers(f"{definition}\n#include H", []).have_changed()


def test_what_is_no_header_costs_nothing(tmp_path):
    assert Headers("// #include NAME\n/* #include <a.h> */", ["-I."]).digest() is None
    os.mkfifo(tmp_path / "pipe")
    assert not Headers(f'#include "{tmp_path}/pipe"\n#include "/dev/zero"', []).have_changed()


def test_a_kernel_follows_its_headers_and_is_warm_meanwhile(new_harness, device, tmp_path):
    harness, first, second = new_harness(device=device), tmp_path / "first/gain.h", tmp_path / "second/gain.h"
    options = (f"-I{first.parent}", f"-I{second.parent}")
    named = kernel("#include <gain.h>" + BODY, "k", (1,), out(1, "int32"), options=options)
    by_macro = replace(named, source="#define NAME <gain.h>\n#include NAME" + BODY)
    computed = replace(named, source="#define NAME(stem) <stem.h>\n#include NAME(gain)" + BODY)
    (tmp_path / "manifest.toml").write_text(MANIFEST)
    (tmp_path / "k.cl").write_text(f'#include "{second}"' + BODY)
    added = job_for(tmp_path, [out(1, "int32")])
    for gain in (1, 2):
        set_gain(second, gain)
        assert harness.values(named) == harness.values(by_macro) == harness.values(computed) == [gain]
        assert decode(run_job(harness, added).outputs[0]) == gain
    assert harness.run(named).warmup_ms == harness.run(by_macro).warmup_ms == 0
    set_gain(first, 1)
    assert harness.values(named) == [1]
    first.unlink(), second.unlink()
    harness.fails(named, "build_failed", "gain.h")
    set_gain(second, 2)
    assert harness.values(named) == [2]


def test_a_programs_variables_start_afresh(new_harness, cpu_device):
    harness = new_harness(device=cpu_device)
    counting = kernel(
        "__global int calls = 0;\n#define GAIN ++calls" + BODY,
        "k",
        (1,),
        out(1, "int32"),
        options=("-cl-std=CL2.0",),
    )
    assert harness.values(counting) == harness.values(counting) == [1]
    static = "int next(const int by) { static int calls; return calls += by; }\n#define GAIN next(1)"
    inner = replace(counting, source=static + BODY)
    assert harness.values(inner) == harness.values(inner) == [1]
    table = replace(counting, source="static const int gains[] = {4, 5};\n#define GAIN gains[1]" + BODY)
    assert harness.values(table) == [5]
    assert harness.run(table).warmup_ms == 0


@pytest.mark.parametrize("write", ["((__global int *)x)[0]++", "bump(x)"])
def test_a_kernel_that_drops_const_does_not_change_resident_data(kernels, tmp_path, write):
    source = f"""void bump(__global int *x) {{ x[0]++; }}
    __kernel void k(__global const int *x, __global int *o) {{
        {write};
        o[0] = *(__global const volatile int *)x;
    }}"""
    np.int32(5).tofile(tmp_path / "blob")
    task = kernel(source, "k", (1,), Arg("in", "int32", (1,), ref="x"), out(1, "int32"))
    job = Job(task, program_key(task), {"x": str(tmp_path / "blob")}, residence=Residence({"x": write}))
    assert [decode(run_job(kernels, job).outputs[0]) for _ in range(2)] == [6, 6]
