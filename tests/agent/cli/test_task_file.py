import json

import pytest

from edgesched._errors import TaskError
from edgesched_agent.cli.task_file import read_task

TASK = {
    "kernel": "k",
    "source": "// café\nbody",
    "needs": {"labels": {"Zone": "North"}},
    "args": [{"dtype": "float32", "data": [1.5, "NaN", "-Infinity"]}],
}
JSON = r"""

{"Kernel": "k", "source": "// café\nbody", "NEEDS": {"Labels": {"Zone": "North"}},

 "args": [{"DType": "float32", "data": [1.5, NaN, -Infinity]}]}
"""
TOML = '''

Kernel = "k"
source = """// café
body"""
needs.Labels.Zone = "North"

[[ARGS]]
DType = "float32"
data = [1.5, nan, -inf]
'''


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    ("name", "text"), [("t.json", JSON), ("T.TOML", TOML), ("task", JSON), ("task.txt", TOML)]
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert json.loads(read_task(str(tmp_path / name)), parse_constant=str) == TASK


BAD = {
    "json syntax": (b'{"kernel": "k",\n "args": [1,]}', "JSON at line 2, column 13"),
    "toml syntax": (b'kernel = "k"\nargs =\xc2\xa0[]', r"TOML at line 2, column 7 \('\\xa0'\)"),
    "toml cut short": (b'kernel = "k"\nargs = [1,\n', "TOML at line 2, column 11"),
    "empty": (b" \n", "empty"),
    "a list": (b"[1]", "one object"),
    "latin-1": (b'{\n"kernel": "caf\xe9"}', "line 2 is not UTF-8"),
    "utf-16 cut short": ('{\n"kernel": "k"}'.encode("utf-16")[:-1], "line 2 is not UTF-16"),
    "repeated key": (b'{"kernel": "a", "KERNEL": "b"}', "given twice"),
    "a date": (b"id = 2024-01-02", "put 2024-01-02 in quotes"),
    "overflow": (b'{"timeout_s": 1e999}', "too large"),
    "overflow in toml": (b"args = [{data = 1e999}]", "1e999 is too large"),
    "deep json": (b"[" * 100_000, "nested"),
    "deep toml": (b"a = " + b"[" * 100_000, "nested"),
    "deep key": (b"a." * 500_000 + b"a = 1", "nested"),
    "deep inline key": (b"a = {" + b"a." * 500_000 + b"a = 1}", "nested"),
    "many lists": (b"[" + b"[]," * 600_000 + b"[]]", "too_large"),
    "huge": (b" " * (17 << 20), "too_large: .* 16.0 MiB"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, case):
    content, message = BAD[case]
    (tmp_path / "task").write_bytes(content)
    with pytest.raises(TaskError, match=message):
        read_task(str(tmp_path / "task"))
