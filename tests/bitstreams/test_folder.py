import hashlib
import os
import shutil
from contextlib import contextmanager

import numpy as np
import pytest

from edgesched._errors import TaskError
from edgesched._protocol.advert import Device
from edgesched_bitstreams import library
from edgesched_bitstreams.binaries import check_variant
from edgesched_bitstreams.folder import read_folder
from edgesched_bitstreams.manifest import from_json
from edgesched_bitstreams.trial import sample_call
from tests.support.devices.fpga_binaries import aocx, bit, xclbin

HLS = {"vadd": ["void* a", "unsigned long n", "void* b", "void* out"]}
HLS_KEYS = 'entry = "vadd"\nargs = ["a", "n", "b", "out"]\ndtypes = { n = "uint64" }'


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(library.folder_of("vector_add"), tmp_path / "kernel")


def edit(folder, old, new):
    text = (folder / "manifest.toml").read_text()
    assert old in text
    (folder / "manifest.toml").write_text(text.replace(old, new, 1))


def add_binary(folder, data, keys=""):
    (folder / "design").write_bytes(data)
    digest = hashlib.sha256(data).hexdigest()
    with (folder / "manifest.toml").open("a") as file:
        file.write(f'[[variants]]\nbinary = "design"\nsha256 = "{digest}"\nsingle_work_item = true\n{keys}\n')
    return digest


@contextmanager
def refused(words):
    with pytest.raises(TaskError) as caught:
        yield
    assert caught.value.code == "invalid"
    assert words in caught.value.message


def test_the_record_lists_what_devices_can_run(folder):
    digest = add_binary(folder, xclbin(kernels=HLS), HLS_KEYS)
    read = read_folder(folder)
    assert [variant.file for variant in from_json(read.kernel.manifest).variants] == [
        "vector_add.cl",
        "design",
    ]
    assert [(v.binary, v.device_type) for v in read.kernel.variants] == [(False, None), (True, "fpga")]
    assert read.files[digest] == folder / "design"
    assert read.kernel.variants[1].size_bytes == (folder / "design").stat().st_size


U50, U250 = "xilinx_u50_gen3x16_xdma", "xilinx_u250_gen3x16"


@pytest.mark.parametrize(
    ("data", "keys", "suited", "others"),
    [
        (xclbin(), "", [f"{U50}_base_5", f"{U50}_5_202210_1"], [f"{U50}_base_4", f"{U50}_base_55", "edge"]),
        (xclbin(f"{U250}_xdma_4_1_202210_1"), "", [f"{U250}_xdma_shell_4_1"], [f"{U250}_base_4"]),
        (
            xclbin("xilinx_u200_xdma_201830_2"),
            "",
            ["xilinx_u200_xdma_201830_2"],
            ["xilinx_u200_xdma_201830_1"],
        ),
        (xclbin("k" * 80), "", ["k" * 80], ["k" * 62]),
        (xclbin("xilinx_kv260"), 'devices = ["Edge", "kv26?"]', ["edge", "KV260", "xilinx_kv260"], ["kr260"]),
        (xclbin(), f'board = "{U50}_base_5"', [f"{U50}_base_5"], [""]),
        (aocx("PAC_[a]10"), "", ["pac_[a]10"], ["pac_a10"]),
        (b"anything", 'raw = true\ndevice_type = "FPGA"\nboard = "Emulator"', ["EMULATOR"], ["pac_a10"]),
    ],
    ids=range(8),
)
def test_placement_and_the_worker_agree_on_which_boards_suit(folder, data, keys, suited, others):
    add_binary(folder, data, keys)
    read = read_folder(folder)
    for board in suited + others:
        chosen = read.kernel.variant_for(Device("a/fpga0", "fpga", board, 0, opencl=True, board=board))
        assert chosen == (1 if board in suited else None), board
    for board in suited:
        assert check_variant(read.manifest, 1, folder / "design", board) == read.kernel.variants[1]
    for board in others:
        with refused(f"but this device is {board!r}"):
            check_variant(read.manifest, 1, folder / "design", board)


def taking(*parameters):
    return {"vector_add": ["float* a", "float* b", "float* out", *parameters]}


UNSUITED = {
    "truncated": (xclbin()[:-1], ""),
    "v++ --link": (bit(), ""),
    "holds no FPGA image": (aocx(image=None), ""),
    "raw = true": (b"a driver's own", ""),
    "it is empty": (b"", 'raw = true\ndevice_type = "cpu"'),
    "built for pac_a10, but the manifest says 'pac_s10'": (aocx(), 'board = "pac_s10"'),
    "names no board": (xclbin(""), ""),
    "did you mean 'vector_add'": (xclbin(), 'entry = "vector_ad"'),
    "vector_add(a, b, out), but the manifest passes (a, b, out, n)": (aocx(kernels=taking()), ""),
    "a value of 8 bytes, but the manifest passes n, a value of int32": (
        xclbin(kernels=taking("size_t n")),
        "",
    ),
    "`long n`": (aocx(kernels=taking("long n")), ""),
    "`float n`": (xclbin(kernels=taking("float n")), ""),
    "`int* n`, a buffer": (aocx(kernels=taking("int* n")), ""),
    "a stream": (xclbin(kernels=taking("stream n")), ""),
    "`float* a`, a buffer, but the manifest passes b": (xclbin(), 'args = ["b", "a", "out", "n"]'),
}


@pytest.mark.parametrize("words", UNSUITED)
def test_a_binary_that_does_not_suit_its_variant_is_refused(folder, words):
    add_binary(folder, *UNSUITED[words])
    with refused(words):
        read_folder(folder)


def test_a_missing_or_wrong_checksum_is_answered_with_the_right_one(folder):
    digest = add_binary(folder, xclbin())
    edit(folder, digest, digest.upper())
    manifest = read_folder(folder).manifest
    (folder / "design").write_bytes(damaged := xclbin(image=b"imagf"))
    right = f'sha256 = "{hashlib.sha256(damaged).hexdigest()}"'
    with refused(right):
        check_variant(manifest, 1, folder / "design", None)
    edit(folder, "sha256 =", "# ")
    with refused(f"needs its checksum in the manifest: {right}"):
        read_folder(folder)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("format = 1", "format = 2", "must say format = 1"),
        ("[[variants]]", "[[variants", "line 13"),
        ("summary", "sumary", "unknown key 'sumary'; did you mean 'summary'?"),
        ("local_size", "Local-Size", "variants[0]: unknown key 'Local-Size'; did you mean 'local_size'?"),
        ("mode", "mod", "arrays[0]: unknown key 'mod'; did you mean 'mode'?"),
        ("any_local_size", "limits = { n = { mx = 1 } }\nany_local_size", "did you mean 'max'?"),
        ("[check]", "values = []\n[check]", "it belongs above the first [table]"),
        ('name = "vector_add"', "", "missing key `name`"),
        ('name = "vector_add"', 'name = "a/b"', "name must be 1 to 63"),
        ('name = "b"', 'name = "n"', "'n' names two arguments"),
        ('name = "b"', 'name = "b c"', "arrays[1].name: must be a name as in C"),
        ('shape = ["n"]', 'shape = ["q"]', "'q' is not among the sizes"),
        ("float32", "float", "unknown dtype 'float'"),
        ('"fpga"', '"fgpa"', "did you mean 'fpga'"),
        ("[256]", "[16, 16]", "as many dimensions"),
        ('global_size = ["n"]', "", "either global_size or single_work_item"),
        ("any_local_size", 'binary = "x"\nany_local_size', "either source or binary"),
        ("any_local_size", "raw = true\nany_local_size", "raw is for a binary"),
        ('source = "vector_add_fpga.cl"', 'binary = "x"\nraw = true', "needs board or devices"),
        ("any_local_size", 'args = ["a", "out", "n"]\nany_local_size', "leaves out b"),
        ("single_work_item", 'args = ["a", "b", "out"]\nsingle_work_item', "leaves out n; pass it"),
        ("any_local_size", 'args = ["a", "a"]\nany_local_size', "has 'a' twice"),
        ("any_local_size", 'dtypes = { n = "float32" }\nany_local_size', "a size cannot have the dtype"),
        ("sizes", "limits = { n = { min = 5, max = 7, multiple_of = 4 } }\nsizes", "no size is within"),
        ("sizes", 'values = [{ name = "k", dtype = "uint8", default = 256 }]\nsizes', "not a finite uint8"),
        ("sizes", 'values = [{ name = "k", dtype = "int8", default = 2, max = 1 }]\nsizes', "in that order"),
        ("any_local_size", 'device_type = "fpga"\nany_local_size', "has only FPGA source"),
        ("any_local_size", 'entry = "vadd"\nany_local_size', "does not mention 'vadd'"),
        ("vector_add_fpga.cl", "gone.cl", "No such file"),
        ("vector_add.cl", "../outside.cl", "is not a file inside"),
        ("vector_add.cl", "link.cl", "is not a file inside"),
        ("vector_add.cl", r"a\u0000", "is not a file inside"),
        ("vector_add.cl", "pipe.cl", "not a regular file"),
        ("vector_add.cl", "large.cl", "larger than the limit of 1.0 MiB"),
        pytest.param("sizes", "#" * 70_000 + "\nsizes", "larger than the limit of 64.0 KiB", id="long"),
        pytest.param("sizes", "x = " + "[" * 9000 + "\nsizes", "nested more than", id="deep"),
        pytest.param("sizes", "a." * 300 + "sizes", "nested more than", id="dotted"),
    ],
)
def test_a_bad_folder_is_refused(folder, old, new, words):
    (folder / "link.cl").symlink_to(shutil.copy(folder / "vector_add.cl", folder.parent / "outside.cl"))
    os.mkfifo(folder / "pipe.cl")
    with (folder / "large.cl").open("wb") as file:
        file.truncate(2**20 + 1)
    edit(folder, old, new)
    with refused(words):
        read_folder(folder)


def test_outputs_cannot_change_places(folder):
    edit(folder, 'name = "b", mode = "in"', 'name = "b", mode = "inout"')
    edit(folder, "any_local_size", 'args = ["a", "out", "b", "n"]\nany_local_size')
    with refused("must keep the outputs in the order b, out"):
        read_folder(folder)


def test_a_folder_as_windows_saves_it_gives_the_same_record(folder):
    (folder / "src").mkdir()
    (folder / "vector_add.cl").rename(folder / "src/vector_add.cl")
    edit(folder, '"vector_add.cl"', r"'src\vector_add.cl'")
    clean, text = read_folder(folder), (folder / "manifest.toml").read_text()
    (folder / "manifest.toml").write_text(text, "utf-8-sig", newline="\r\n")
    assert read_folder(folder) == clean
    (folder / "manifest.toml").write_text(text, "utf-16")
    assert read_folder(folder) == clean
    (folder / "manifest.toml").write_text(f"# caf\xe9\n{text}", "cp1252")
    with refused("line 1 is not UTF-8 text; save the file as UTF-8"):
        read_folder(folder)


def test_a_sample_call_is_seeded_and_takes_its_answer_from_the_folder(folder):
    (folder / "reference.py").write_text("def reference(b, n):\n    return b * n\n")
    args, (expected,), tolerance = sample_call(folder)
    assert args == sample_call(folder)[0]
    assert args[0].data != args[1].data
    assert np.array_equal(expected, np.frombuffer(args[1].data, "float32") * 10007)
    assert tolerance == 0


@pytest.mark.parametrize(
    ("old", "new", "reference", "words"),
    [
        ("[check]\nsizes", "#", "", "no [check] table"),
        ("n = 10007", "", "", "does not give n"),
        ("10007", "1000000000", "", "larger than 256.0 MiB"),
        ("", "", "", "NameError"),
        ("", "", "def reference(a): return a[1:]", "shapes [(10006,)], not [(10007,)]"),
    ],
)
def test_a_sample_call_that_cannot_be_made_says_why(folder, old, new, reference, words):
    edit(folder, old, new)
    (folder / "reference.py").write_text(reference)
    with refused(words):
        sample_call(folder)
