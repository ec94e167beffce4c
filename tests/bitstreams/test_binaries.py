import os
import struct
import tracemalloc

import msgspec
import pytest

from edgesched._errors import TaskError
from edgesched_bitstreams.binaries import inspect_file
from tests.support.devices.fpga_binaries import UUID, aocx, bit, xclbin

KERNELS = {"scale": ["float* x", "unsigned long n"], "idle": []}
WHOLE = {"xclbin": xclbin(), "aocx": aocx(), "aocx of 64 bits": aocx(bits=64), "bit": bit()}


@pytest.fixture
def inspect(tmp_path):
    def inspect(data):
        (tmp_path / "design").write_bytes(data)
        return msgspec.json.decode(msgspec.json.encode(inspect_file(tmp_path / "design")))

    return inspect


def listed(size_bytes):
    args = [
        {"name": "x", "kind": "buffer", "type": "float*", "size_bytes": None},
        {"name": "n", "kind": "value", "type": "unsigned long", "size_bytes": size_bytes},
    ]
    return [{"name": "scale", "args": args}, {"name": "idle", "args": []}]


def patched(data, offset, layout, number):
    changed = bytearray(data)
    struct.pack_into(layout, changed, offset, number)
    return changed


def test_each_format_is_told_by_its_content(inspect):
    assert inspect(xclbin("u50", KERNELS)) == {
        "format": "xclbin",
        "board": "u50",
        "uuid": str(UUID),
        "kernels": listed(8),
    }
    for made in aocx("a10", KERNELS), aocx("a10", KERNELS, bits=64), aocx("a10", KERNELS, image=None):
        assert inspect(made) == {"format": "aocx", "board": "a10", "uuid": None, "kernels": listed(None)}
    assert inspect(bit("7z020clg400")) == {
        "format": "bit",
        "board": "7z020clg400",
        "uuid": None,
        "kernels": [],
    }


def test_an_xclbins_arguments_go_by_id_without_those_that_the_runtime_sets(inspect):
    args = [("b", "1"), ("work_dim", ""), ("a", "0")]
    xml = "".join(f'<arg name="{name}" id="{id}" addressQualifier="1"/>' for name, id in args)
    (kernel,) = inspect(xclbin(xml=f'<p><kernel name="k">{xml}</kernel></p>\0'))["kernels"]
    assert [arg["name"] for arg in kernel["args"]] == ["a", "b"]


def test_a_signature_may_follow_an_xclbin(inspect):
    assert inspect(xclbin() + b"signature") == inspect(xclbin())


@pytest.mark.parametrize("name", WHOLE)
def test_a_file_cut_at_any_byte_is_refused(tmp_path, name):
    path = tmp_path / "design"
    path.write_bytes(WHOLE[name])
    for size in reversed(range(len(WHOLE[name]))):
        os.truncate(path, size)
        with pytest.raises(TaskError, match="truncated" if size else "empty"):
            inspect_file(path)


REFUSED = {
    "claims 4294967295 sections": patched(xclbin(), 448, "<I", 2**32 - 1),
    "section 0 lies outside": patched(xclbin(), 456 + 24, "<Q", 8),
    "section 1 lies outside": patched(xclbin(), 496 + 32, "<Q", 2**64 - 1),
    "a length of 0 bytes": patched(patched(xclbin(), 448, "<I", 0), 304, "<Q", 0),
    "is not XML": xclbin(xml="<project>"),
    "declares a document type": xclbin(xml='<!DOCTYPE p [<!ENTITY e "text">]><p>&e;</p>'),
    "more than 200000 tags": xclbin(xml="<a>" * 200_001),
    "not numbered": xclbin().replace(b'id="1"', b'id="0"'),
    "the id of an argument is 'x'": xclbin().replace(b'id="1"', b'id="x"'),
    "unknown addressQualifier 9": xclbin().replace(b'Qualifier="1"', b'Qualifier="9"'),
    r"the platform's name is '\x1b[2J'": xclbin("\x1b[2J"),
    "no section .acl.board": aocx(board=None),
    "little-endian": patched(aocx(), 5, "B", 2),
    "no usable table": patched(aocx(), 50, "<H", 99),
    "section 4 ends at byte": patched(aocx(), -20, "<I", 2**31),
    "section 4 has no name": patched(aocx(), -40, "<I", 2**31),
    "unknown opencl_access_type 7": aocx().replace(b'type="2"', b'type="7"'),
    "no sync word": bit(data=bytes(64)),
    "field a is not at byte 13": patched(bit(), 13, "B", 0),
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\n",
    "gzip": b"\x1f\x8b\x08" + bytes(64),
    "it is not an .xclbin": b"__kernel void k() {}",
}


@pytest.mark.parametrize("words", REFUSED)
def test_a_corrupt_file_is_refused_with_the_cause(inspect, words):
    with pytest.raises(TaskError) as caught:
        inspect(REFUSED[words])
    assert caught.value.code == "invalid"
    assert words in caught.value.message.partition("design: ")[2]


def test_only_regular_files_are_read(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, words in {"pipe": "not a regular file", ".": "Is a directory", "gone": "No such file"}.items():
        with pytest.raises(TaskError, match=words):
            inspect_file(tmp_path / name)


def test_a_large_file_is_not_read_into_memory(tmp_path):
    path, size = tmp_path / "design", 2**30
    made = patched(xclbin(), 304, "<Q", size)
    path.write_bytes(patched(made, 456 + 32, "<Q", size - 1000))
    os.truncate(path, size)
    tracemalloc.start()
    try:
        assert inspect_file(path).kernels[0].name == "vector_add"
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
    path.write_bytes(patched(made, 496 + 32, "<Q", size - 1000))
    os.truncate(path, size)
    with pytest.raises(TaskError, match="larger than the limit of 16"):
        inspect_file(path)
