import random

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from edgesched._errors import TaskError
from edgesched._onnx_files import external_files
from tests import models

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
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 90\n")
    with pytest.raises(TaskError, match="Git LFS pointer"):
        external_files(path)
