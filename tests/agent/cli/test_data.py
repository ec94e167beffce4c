import json
import os
import random
import stat

import numpy as np
import pytest

from edgesched_agent.cli.files import whole_or_nothing

CONTENT = random.Random(1).randbytes(3_000_001)


def test_a_file_is_stored_listed_fetched_and_deleted(agent, tmp_path):
    (tmp_path / "in.bin").write_bytes(CONTENT)
    put = agent.cli("data", "put", tmp_path / "in.bin", "--node=b", "--copies=2", "--ttl=3h")
    assert put.stderr == ""
    ref = put.stdout.removesuffix("\n")
    (row,) = [line for line in agent.cli("data", "list").stdout.splitlines() if ref in line]
    assert row.split() == [ref, "2.9", "MiB", "bytes", "a,b", "3", "h"]
    assert agent.cli("data", "get", ref, text=False).stdout == CONTENT

    assert agent.cli("data", "delete", ref).returncode == 0
    gone = agent.cli("data", "get", ref, "-o", tmp_path / "in.bin")
    assert (gone.returncode, "not_found" in gone.stderr) == (1, True)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [CONTENT]


def test_stdin_is_stored(agent):
    put = agent.cli("data", "put", "-", "--json", input="piped")
    with agent.connect() as mesh:
        assert mesh.get(json.loads(put.stdout)["ref"]) == b"piped"


@pytest.mark.parametrize(("dtype", "order"), [("<f4", "C"), (">i8", "F")])
def test_an_npy_file_keeps_its_type_and_shape(agent, tmp_path, dtype, order):
    array = np.arange(600 * 700).reshape(600, 700).astype(dtype, order=order)
    np.save(tmp_path / "in.npy", array)
    ref = agent.cli("data", "put", tmp_path / "in.npy").stdout.strip()
    assert agent.cli("data", "get", ref, tmp_path / "out.NPY").returncode == 0
    fetched = np.load(tmp_path / "out.NPY")
    assert fetched.dtype.name == array.dtype.name
    assert np.array_equal(fetched, array)


def test_a_cut_npy_file_is_bad_input(agent, tmp_path):
    np.save(tmp_path / "in.npy", np.arange(100))
    os.truncate(tmp_path / "in.npy", 500)
    put = agent.cli("data", "put", tmp_path / "in.npy")
    assert (put.returncode, "not a whole .npy file" in put.stderr) == (2, True)


def test_a_named_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with os.fdopen(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        with whole_or_nothing(str(tmp_path / "pipe")) as file:
            file.write(b"data")
        assert reader.read() == b"data"
    assert stat.S_ISFIFO((tmp_path / "pipe").stat().st_mode)
