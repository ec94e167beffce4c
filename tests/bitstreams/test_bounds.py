"""Placement reads a call's sizes from the kernel's record, and must agree with the worker's check."""

import shutil
from itertools import product

from edgesched._errors import TaskError
from edgesched._protocol.advert import Device
from edgesched._spec.dtypes import pack
from edgesched._spec.task import Arg
from edgesched_bitstreams import library
from edgesched_bitstreams.call import check_call
from edgesched_bitstreams.folder import read_folder

NARROW = [
    'global_size = ["width", "height"]\ndevice_type = "gpu"\nlimits = { width = { min = 8, max = 64 } }',
    "single_work_item = true\nlimits = { height = { multiple_of = 4 } }",
    'single_work_item = true\ndtypes = { width = "int8" }',
    'global_size = ["width", "height"]\nlocal_size = [8, 1]\nargs = [ARRAYS, "scale"]',
]


def narrowed_sobel(tmp_path):
    folder = shutil.copytree(library.folder_of("sobel"), tmp_path / "kernel")
    arrays = ", ".join(f'"{array.name}"' for array in read_folder(folder).manifest.arrays)
    with (folder / "manifest.toml").open("a") as file:
        for keys in NARROW:
            file.write(f'[[variants]]\nsource = "sobel.cl"\n{keys.replace("ARRAYS", arrays)}\n')
    return read_folder(folder)


def call_of(manifest, height, width, *, flat):
    shape, sizes = (height * width,) if flat else (height, width), {"height": height, "width": width}
    stated = [Arg("value", "int64", (), pack("int64", [sizes[name]], name)) for name in manifest.sizes]
    arrays = [Arg(array.mode, array.dtype, shape) for array in manifest.arrays]
    return [*arrays, Arg("value", "float32", (), pack("float32", [1], "scale")), *stated * flat]


def test_a_variant_is_ruled_out_just_when_its_worker_would_refuse(tmp_path):
    read, ever = narrowed_sobel(tmp_path), set()
    for height, width, flat in product((3, 8), (7, 8, 64, 65, 127, 128), (False, True)):
        args, refused = call_of(read.manifest, height, width, flat=flat), set()
        for index in range(len(read.kernel.variants)):
            try:
                check_call(read.manifest, index, args, None, 256)
            except TaskError:
                refused.add(index)
        assert read.kernel.exceeded(args).keys() == refused
        ever |= refused
    assert ever == {1, 2, 3, 4}


def test_a_device_falls_back_to_its_next_variant(tmp_path):
    read, gpu = narrowed_sobel(tmp_path), Device("a/gpu0", "gpu", "Radeon", 1, 1, True)
    for width, variant in ((64, 1), (65, 0)):
        exceeded = read.kernel.exceeded(call_of(read.manifest, 8, width, flat=False))
        assert read.kernel.variant_for(gpu, exceeded) == variant
