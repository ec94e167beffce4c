"""`edgesched model`, with real replicas."""

import json
import os

import numpy as np
import pytest

import edgesched
from tests.support import models
from tests.support.harness import wait_for

X = np.arange(8, dtype=np.float32).reshape(2, 4)


def model(agent, *args):
    done = agent.cli("model", *args, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def answer(mesh, name):
    outputs = mesh.model(name).infer({"x": X})
    return outputs.version, float(outputs["y"][0, 1])


def test_deploy_redeploy_roll_back_and_remove(trio, mesh, tmp_path):
    agent = trio["b"]
    printed = agent.cli("model", "deploy", "life", models.scaler(tmp_path / "two.onnx", 2)).stdout
    assert "life version 1 serves on" in printed and "x: float32[n, 4]" in printed
    assert answer(mesh, "life") == (1, 2)
    apart = {"save_as_external_data": True, "size_threshold": 0, "location": "weights.bin"}
    second = mesh.deploy("life", models.scaler(tmp_path / "apart/three.onnx", 3, **apart), replicas=3)
    assert sorted(replica["node"] for replica in second["replicas"]) == ["a", "b", "c"]
    assert answer(mesh, "life") == (2, 3)
    assert model(agent, "rollback", "life")["version"] == 1
    assert answer(mesh, "life") == (1, 2)
    assert agent.cli("model", "rollback", "life").returncode == 2
    model(agent, "remove", "life")
    with pytest.raises(edgesched.TaskError, match="not_found"):
        answer(mesh, "life")
    assert model(agent, "list") == []


def test_a_folder_deployed_again_gives_the_answers_of_its_edited_weights(mesh, trio, tmp_path):
    apart = {"save_as_external_data": True, "size_threshold": 0, "location": "model.onnx_data"}
    weights = models.scaler(tmp_path / "onnx/model.onnx", 2, **apart).with_name("model.onnx_data")
    mesh.deploy("edited", tmp_path, replicas=1)
    before = weights.stat()
    with weights.open("r+b") as file:  # the same inode, size and time
        file.write(np.full(4, 7, np.float32).tobytes())
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert answer(mesh, "edited") == (1, 2)
    mesh.deploy("edited", tmp_path, replicas=1)
    assert answer(mesh, "edited") == (2, 7)
    weights.write_bytes(b"cut")
    with pytest.raises(
        edgesched.TaskError, match=r"invalid: .*weights in 'model.onnx_data', which is cut short"
    ):
        mesh.deploy("edited", tmp_path)
    model(trio["a"], "remove", "edited")


def test_a_corrupt_model_fails_at_deploy_and_the_old_version_serves_on(trio, mesh, tmp_path):
    good = models.scaler(tmp_path / "good.onnx", 2)
    mesh.deploy("steady", good, needs={"labels": {"zone": "north"}})
    (tmp_path / "cut.onnx").write_bytes(good.read_bytes()[:-20])
    (tmp_path / "odd.onnx").write_bytes(good.read_bytes().replace(b"Mul", b"Mux"))
    for name, cause in (("cut", "cut short"), ("odd", "Mux"), ("absent", "No such file")):
        refused = trio["c"].cli("model", "deploy", "steady", tmp_path / f"{name}.onnx")
        assert refused.returncode == 2 and cause in refused.stderr, refused.stderr
    refused = trio["c"].cli("model", "deploy", "steady", good, "--pre", "decode")
    assert refused.returncode == 1 and "has no function 'decode'" in refused.stderr
    assert answer(mesh, "steady") == (1, 2)
    (steady,) = model(trio["a"], "list")
    assert [replica["node"] for replica in steady["replicas"]] == ["a"]
    model(trio["a"], "remove", "steady")


@pytest.mark.parametrize(
    "option", [{"replicas": "2"}, {"replicas": 2.0}, {"pre": len}, {"post": ""}, {"batch": "no"}]
)
def test_a_wrong_option_is_named(mesh, tmp_path, option):
    with pytest.raises(edgesched.TaskError, match=f"invalid: {next(iter(option))}: expected"):
        mesh.deploy("wrong", models.scaler(tmp_path / "m.onnx", 2), **option)


def test_status_counts_answers_and_missed_deadlines(trio, mesh, tmp_path):
    mesh.deploy("counted", models.heavy(tmp_path / "heavy.onnx", 200), replicas=1)
    handle, x = mesh.model("counted"), np.ones((256, 512), np.float32)
    for _ in range(5):
        handle.infer({"x": x})
    with pytest.raises(edgesched.TaskError, match="deadline_missed"):
        handle.infer({"x": x}, deadline_ms=0.01)

    def counted():
        (view,) = mesh.status()["models"]
        return view if view["answered"] == 5 and view["missed"] and view["rate_per_s"] else None

    view = wait_for(counted, "the reports of the caller and of the replica")
    assert view["missed"] == 1 and 0 < view["p50_ms"] <= view["p99_ms"]
    for command in (["status"], ["model", "list"]):
        assert "MISSED" in trio["c"].cli(*command).stdout
    model(trio["a"], "remove", "counted")


def test_a_service_may_call_a_model_but_not_change_it(trio, mesh, tmp_path):
    path = models.scaler(tmp_path / "m.onnx", 2)
    mesh.deploy("shared", path, replicas=1)
    with edgesched.connect(credential=trio["a"].add_service("caller")["credential"]) as caller:
        assert answer(caller, "shared") == (1, 2)
        with pytest.raises(edgesched.TaskError, match="forbidden"):
            caller.deploy("shared", path)
    model(trio["a"], "remove", "shared")


def test_a_model_serves_again_after_every_node_has_restarted(site, tmp_path):
    site.start("a", "b")
    model(site["a"], "deploy", "lasting", models.scaler(tmp_path / "m.onnx", 5))
    for name in "ab":
        site[name].kill()
    for name in "ba":
        site[name].start()
    site.ready()
    with site["b"].connect() as mesh:
        assert answer(mesh, "lasting") == (1, 5)
        wait_for(lambda: len(mesh.status()["models"][0]["replicas"]) == 2, "both replicas")
