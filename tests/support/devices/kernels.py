"""Kernel folders for `edgesched kernel add`. Each kernel computes y = factor * x."""

import hashlib

import edgesched
from tests.support.devices.accelerators import pocl_binary

_SOURCE = """
__kernel void {name}(__global const float *x, __global float *y, int n) {{
    if (get_global_id(0) < n) y[get_global_id(0)] = {factor} * x[get_global_id(0)];
}}"""
_MANIFEST = """
format = 1
name = "{name}"
version = 1
summary = "y = {factor} x"
arrays = [
    {{ name = "x", mode = "in", dtype = "float32", shape = ["n"] }},
    {{ name = "y", mode = "out", dtype = "float32", shape = ["n"] }},
]
sizes = ["n"]
"""
_LAUNCH = 'global_size = ["n"]\nlocal_size = [64]\n'


def scaling_kernel(folder, name, factor, *, source=True, boards=(), most=None):
    """With a binary of its own for each of the modelled `boards`, which takes an n of up to `most`."""
    folder = folder / f"{name}-{factor}"
    folder.mkdir(parents=True)
    text, manifest = _SOURCE.format(name=name, factor=factor), _MANIFEST.format(name=name, factor=factor)
    if source:
        (folder / "any.cl").write_text(text)
        manifest += f'[[variants]]\nsource = "any.cl"\n{_LAUNCH}'
    for board in boards:
        image = pocl_binary(f"{text}\n__kernel void only_on_{board}() {{}}")
        (folder / f"{board}.bin").write_bytes(image)
        manifest += f'[[variants]]\nbinary = "{board}.bin"\nsha256 = "{hashlib.sha256(image).hexdigest()}"\n'
        manifest += f'raw = true\ndevice_type = "fpga"\nboard = "{board}"\n{_LAUNCH}'
        manifest += f"limits = {{ n = {{ max = {most} }} }}\n" if most else ""
    (folder / "manifest.toml").write_text(manifest)
    return folder


def scaling(name, x, **fields):
    return {"kernel": name, "args": [x, edgesched.out(x.shape, "float32")], **fields}
