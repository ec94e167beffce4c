import re
import subprocess
import sys

import pytest

from edgesched._errors import TaskError
from edgesched_bitstreams import library
from edgesched_bitstreams.folder import read_folder
from edgesched_bitstreams.manifest import from_json


def test_reading_a_folder_needs_no_numpy():
    code = (
        "import sys; from edgesched_bitstreams import folder, library;"
        "folder.read_folder(library.folder_of('fir'));"
        "print(*library.kernel_names(), 'numpy' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed == "conv2d fir histogram matmul resize_normalise sobel vector_add False\n"


@pytest.mark.parametrize("name", library.kernel_names())
def test_both_sources_take_the_manifests_arguments_in_order(name):
    manifest = library.load(name)[0]
    assert manifest.name == name
    assert [variant.runs_on for variant in manifest.variants] == [None, "fpga"]
    for variant in manifest.variants:
        source = (library.folder_of(name) / variant.file).read_text()
        parameters = source.split(f"__kernel void {name}(")[1].split(")")[0]
        assert tuple(re.findall(r"(\w+)(?:,|$)", parameters)) == manifest.names


@pytest.mark.parametrize("name", library.kernel_names())
def test_adding_a_shipped_folder_distributes_only_its_portable_source(name):
    folder = read_folder(library.folder_of(name))
    assert [path.name for path in folder.files.values()] == [f"{name}.cl"]
    assert [variant.digest for variant in folder.kernel.variants] == list(folder.files)
    assert from_json(folder.kernel.manifest) == folder.manifest


def test_a_name_is_not_a_path():
    with pytest.raises(TaskError, match="no kernel"):
        library.load("../kernels/matmul")
