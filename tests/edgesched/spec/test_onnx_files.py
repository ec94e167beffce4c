import gzip
import pickle
import random

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from edgesched._errors import TaskError
from edgesched._spec.onnx_files import external_files, graph_in
from tests.support import models

APART = {"save_as_external_data": True, "size_threshold": 0}


def test_a_whole_model_has_none(tmp_path):
    assert external_files(models.scaler(tmp_path / "m.onnx", 2)) == []


def test_weights_are_found_in_constants_and_subgraphs(tmp_path):
    def branch(name):
        node = helper.make_node("Constant", [], ["v"], value=numpy_helper.from_array(np.ones(4, "f"), name))
        return helper.make_graph(
            [node], name, [], [helper.make_tensor_value_info("v", TensorProto.FLOAT, [4])]
        )

    choice = helper.make_node("If", ["c"], ["y"], then_branch=branch("yes"), else_branch=branch("no"))
    ports = {"c": (TensorProto.BOOL, [])}, {"y": (TensorProto.FLOAT, [4])}
    options = APART | {"all_tensors_to_one_file": False, "convert_attribute": True}
    path = models.save(tmp_path / "m.onnx", [choice], *ports, {"top": np.ones(4, "f")}, **options)
    assert external_files(path) == ["no", "top", "yes"]
    (tmp_path / "yes").unlink()
    with pytest.raises(TaskError, match="'yes', which is not beside it"):
        external_files(path)


@pytest.mark.parametrize("location", ["../w", "/etc/hostname", "a/../../w"])
def test_weights_outside_the_folder_are_refused(tmp_path, location):
    path = models.scaler(tmp_path / "m.onnx", 2, **APART, location="w")
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    path.write_bytes(model.SerializeToString())
    with pytest.raises(TaskError, match="outside its folder"):
        external_files(path)


def test_damage_gives_a_clear_error_or_none(tmp_path):
    whole = models.scaler(tmp_path / "m.onnx", 2, **APART, location="w").read_bytes()
    path, draw, refused = tmp_path / "damaged.onnx", random.Random(1), 0
    for _ in range(500):
        data = bytearray(whole[: draw.choice([len(whole), draw.randrange(1, len(whole))])])
        data[draw.randrange(len(data))] = draw.randrange(256)
        path.write_bytes(data)
        try:
            assert external_files(path) in ([], ["w"])
        except TaskError:
            refused += 1
    assert refused > 200


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 90\n"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty$"),
        (POINTER, "Git LFS pointer"),
        (b"\x0a" + bytes(7) + b'{"w":{}}  ', "safetensors"),
        (b"PK\x03\x04" + bytes(40), "zip archive, as PyTorch"),
        (pickle.dumps({"w": [1.0]}), "a pickle"),
        (b"GGUF\x03\0\0\0", "GGUF"),
        (b"\x1c\0\0\0TFL3", "TensorFlow Lite"),
        (gzip.compress(b"model", mtime=0), "gzip"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (numpy_helper.from_array(np.ones(2)).SerializeToString(), "another format"),
    ],
)
def test_a_file_of_another_kind_is_named(tmp_path, content, cause):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(TaskError, match=cause):
        external_files(tmp_path / "m.onnx")


def test_weights_that_git_lfs_has_not_fetched(tmp_path):
    path = models.scaler(tmp_path / "m.onnx", 2, **APART, location="w")
    (tmp_path / "w").write_bytes(POINTER)  # long enough to be read as the weights
    with pytest.raises(TaskError, match="'w', which is a Git LFS pointer"):
        external_files(path)


def folder_of(folder, names):
    for name in names.split():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    return folder


@pytest.mark.parametrize(
    "names",
    [
        "onnx/model.onnx onnx/model_q4.onnx model.safetensors",
        "yolo.ONNX ._yolo.onnx old/a.onnx",
        "onnx/a.ort",
    ],
)
def test_a_folder_stands_for_its_usual_or_only_graph(tmp_path, names):
    assert graph_in(folder_of(tmp_path, names)) == tmp_path / names.split()[0]


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("onnx/encoder.onnx onnx/decoder.onnx", "to deploy: 'onnx/decoder.onnx', 'onnx/encoder.onnx'"),
        ("model.onnx onnx/model.onnx", "to deploy: 'model.onnx', 'onnx/model.onnx'"),
        ("1/model.onnx", "to deploy: '1/model.onnx'"),
        ("config.json model.safetensors", "only 'model.safetensors'; export"),
        ("", "has no .onnx or .ort file$"),
    ],
)
def test_any_other_folder_is_refused_with_what_it_holds(tmp_path, names, cause):
    with pytest.raises(TaskError, match=cause):
        graph_in(folder_of(tmp_path, names))
