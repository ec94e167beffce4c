import subprocess
import sys
from pathlib import Path

import pytest

from edgesched._errors import TaskError
from edgesched_bitstreams import library
from edgesched_bitstreams.manifest_file import read_manifest


def test_listing_the_kernels_needs_no_numpy():
    code = "import sys, edgesched_bitstreams.library as l; print(*l.kernel_names(), 'numpy' in sys.modules)"
    assert (
        subprocess.check_output([sys.executable, "-c", code], text=True) == "conv2d matmul vector_add False\n"
    )


@pytest.mark.parametrize("name", library.kernel_names())
def test_a_manifest_names_its_kernels_arguments_in_order(name):
    manifest, _, source = library.load(name)
    parameters = source.split(f"__kernel void {manifest.name}(")[1].split(")")[0].split(",")
    assert manifest.name == name
    assert [parameter.split()[-1] for parameter in parameters] == [
        *(f"*{array.name}" for array in manifest.arrays),
        *manifest.sizes,
    ]


def test_a_name_is_not_a_path():
    with pytest.raises(TaskError, match="no kernel"):
        library.load("../kernels/matmul")


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("format = 1", "format = 2", "format"),
        ('["m", "k"]', '["m", "q"]', "'q' is not among the sizes"),
        ("float32", "float", "unknown dtype"),
        ("[16, 16]", "[16]", "as many dimensions"),
        ("summary", "sumary", "sumary"),
        ("[[variants]]", "[[variants", "line"),
    ],
)
def test_a_bad_manifest_is_refused(tmp_path, old, new, words):
    text = (Path(library.__file__).parent / "kernels/matmul/manifest.toml").read_text()
    (tmp_path / "manifest.toml").write_text(text.replace(old, new))
    with pytest.raises(TaskError) as caught:
        read_manifest(tmp_path / "manifest.toml")
    assert words in caught.value.message.split("manifest.toml: ")[1]
