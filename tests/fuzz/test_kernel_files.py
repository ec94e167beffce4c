import json
import math
import tomllib

import pytest

from edgesched._errors import TaskError
from edgesched._spec.task import Arg
from edgesched_bitstreams import library
from edgesched_bitstreams.binaries import inspect_file
from edgesched_bitstreams.call import check_call, resolved
from edgesched_bitstreams.manifest import from_json, to_json
from edgesched_bitstreams.manifest_file import read_manifest
from tests.fuzz.mutation import draws, garbled, reshaped
from tests.fuzz.test_parsers import fuzz
from tests.support.devices.fpga_binaries import aocx, bit, xclbin

MANIFESTS = [
    tomllib.loads((library.folder_of(name) / "manifest.toml").read_text()) for name in library.kernel_names()
]
for written in MANIFESTS:
    size = written["sizes"][0]
    del written["check"]["sizes"]
    written["variants"].append(
        {
            "binary": "design.xclbin",
            "devices": ["edge"],
            "args": [*written["sizes"], *(a["name"] for a in written.get("values", []) + written["arrays"])],
            "dtypes": {size: "uint8"},
            "limits": {size: {"min": 0, "max": 64, "multiple_of": 1}},
            "single_work_item": True,
        }
    )


def overwritten(draw, data):
    """Keeps the length, so that damage gets past the first check."""
    data = bytearray(data)
    for _ in range(draw.choice([1, 1, 2, 8])):
        at, width = draw.randrange(len(data)), draw.choice([1, 1, 2, 4, 8])
        patch = draw.choice([draw.randbytes(width), bytes(width), b"\xff" * width, b"9" * width])
        data[at : at + width] = patch[: len(data) - at]
    return bytes(data)


def as_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {as_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(as_toml, value)) + "]"
    return repr(value) if isinstance(value, float) else json.dumps(value, ensure_ascii=False)


@pytest.mark.parametrize("whole", [xclbin(), aocx(), aocx(bits=64), bit()], ids=["xclbin", "32", "64", "bit"])
def test_binaries(tmp_path, whole):
    def check(data):
        (tmp_path / "design").write_bytes(data)
        try:
            binary = inspect_file(tmp_path / "design")
        except TaskError as error:
            assert error.code == "invalid" and error.message.isprintable()
            return False
        assert (binary.board + "".join(kernel.name for kernel in binary.kernels)).isprintable()
        return True

    fuzz(check, (garbled(draw, overwritten(draw, whole)) for draw in draws(1000)))


def check_calls(manifest):
    """Whatever a manifest says, a call is refused or gets one argument for each of the kernel's."""
    sizes = dict.fromkeys(manifest.sizes, 2)
    args = [Arg(array.mode, array.dtype, resolved(array.shape, sizes)) for array in manifest.arrays]
    for index, variant in enumerate(manifest.variants):
        try:
            call = check_call(manifest, index, args, None, 64)
        except TaskError:
            continue
        assert len(call.arguments(args)) == len(manifest.order(variant))
        assert math.prod(call.global_size) % math.prod(call.local_size or ()) == 0


def test_manifests(tmp_path):
    def check(data):
        (tmp_path / "manifest.toml").write_bytes(data)
        try:
            manifest = read_manifest(tmp_path / "manifest.toml")
        except TaskError as error:
            assert error.code == "invalid" and error.message.isprintable()
            return False
        assert from_json(to_json(manifest)) == manifest
        check_calls(manifest)
        return True

    def text(draw):
        changed = reshaped(draw, draw.choice(MANIFESTS), binary=False)
        items = changed.items() if isinstance(changed, dict) else [("format", changed)]
        return garbled(draw, "\n".join(f"{key} = {as_toml(value)}" for key, value in items).encode())

    fuzz(check, map(text, draws(2000)))
