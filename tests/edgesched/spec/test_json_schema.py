import json
import re
import subprocess
import tomllib

from jsonschema import Draft202012Validator

from edgesched._errors import TaskError
from edgesched._spec.json_schema import task_schema
from edgesched._spec.schema import parse_task
from tests.support.harness import COMMAND, ROOT

SCHEMA = task_schema()
VALIDATOR = Draft202012Validator(SCHEMA)
ENTRIES = {"kernel", "function", "model", "argv"}
FLOATS = {"dtype": "float32", "data": [1, 2]}
OUT = {"mode": "out", "dtype": "float32", "shape": [2]}


def call(*args, **fields):
    return {"function": "f", "args": list(args), **fields}


def kernel(*args, **fields):
    return {"kernel": "k", "args": list(args), **fields}


GOOD = [
    kernel(FLOATS, OUT | {"keep": True}, {"ref": "earlier/0"}, {"ref": "data-" + "0" * 32}),
    kernel({"mode": "value", "dtype": "int32", "data": 3}, {"mode": "local", "dtype": "int8", "shape": 4}),
    kernel(source="...", global_size=[4, 4], local_size=[2, 2], options="-DN=1", kind="opencl"),
    kernel(source=None, global_size=4, function=None, id=None, kind=None),
    call({"data": {"any": None}}, {"data": None}, {"base64": "AAAA"}, {"mode": "out", "keep": True}),
    call(id="a.b-c_1", account="vision/inspection", after=["x"], retries=0, priority=-3, durable=False),
    call(needs={"device_type": "gpu", "count": 0.5, "labels": {"zone": "north"}}, prefer={"a": "b"}),
    {"model": "m", "inputs": {"x": [[1]], "y": FLOATS, "s": {"dtype": "string", "data": ["a"]}, "n": 3}},
    {"argv": ["true"], "env": {"A": "b"}, "cwd": "/tmp", "gang_size": 2, "min_runtime_s": 0},
]
BAD = [
    [],
    {},
    {"kind": "function"},
    {"kind": "opencl", "function": "f"},
    {"kernel": "k", "function": "f"},
    {"argv": []},
    {"argv": "true"},
    {"argv": ["true"], "cwd": "here"},
    {"argv": ["true"], "args": [FLOATS]},
    {"argv": ["true"], "gang_size": 0},
    {"model": "m", "args": [FLOATS]},
    {"model": "m", "inputs": {"x": {"dtype": "float32"}}},
    {"model": "m", "inputs": {"x": OUT}},
    call(kind="shell"),
    call(timeout=3),
    call(id="a b"),
    call(id="x" * 129),
    call(account="/vision"),
    call(timeout_s=0),
    call(retries=101),
    call(durable="yes"),
    call(needs={"gpus": 1}),
    call(needs={"count": 0}),
    call(prefer={"a": 1}),
    call(source="..."),
    call(FLOATS | {"mode": "inout"}),
    call({"dtype": "string", "data": "a"}),
    call({"ref": "nonsense"}),
    call({}),
    kernel(source="..."),
    kernel(global_size=[1, 1, 1, 1]),
    kernel(global_size=0),
    kernel({"data": [1]}),
    kernel({"dtype": "json", "data": 1}),
    kernel(FLOATS | {"dtype": "float"}),
    kernel(FLOATS | {"mode": "read"}),
    kernel(FLOATS | {"base64": "AAAA"}),
    kernel(FLOATS | {"keep": True}),
    kernel(OUT | {"data": [1, 2]}),
    kernel({"mode": "out", "dtype": "float32"}),
]


def parses(task):
    try:
        parse_task(json.dumps(task).encode(), "id")
    except TaskError:
        return False
    return True


def test_the_file_in_docs_is_what_the_command_prints():
    printed = subprocess.check_output([*COMMAND, "run", "--schema"], text=True)
    assert json.loads(printed) == json.loads(json.dumps(SCHEMA))
    Draft202012Validator.check_schema(json.loads(printed))
    kept = json.loads((ROOT / "docs/task.schema.json").read_text())
    assert kept == json.loads(printed), "run: edgesched run --schema > docs/task.schema.json"


def test_the_schema_and_the_parser_agree():
    for tasks, verdict in ((GOOD, True), (BAD, False)):
        for task in tasks:
            assert (parses(task), VALIDATOR.is_valid(task)) == (verdict, verdict), task


def tasks_in(page):
    text = page.read_text()
    for block in re.findall(r"^```toml\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if ENTRIES & (table := tomllib.loads(block)).keys() and not table.keys() & {"name", "bind", "peer"}:
            yield table
    for start in re.finditer(r'\{\s*"', text):  # also inside a shell's quotes, or Python
        try:
            value, _ = json.JSONDecoder().raw_decode(text, start.start())
        except ValueError:
            continue
        if ENTRIES & value.keys() and not value.keys() & {"state", "ok"}:
            yield value


def test_it_takes_every_task_in_the_manual():
    tasks = [task for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")) for task in tasks_in(page)]
    assert len(tasks) >= 3
    for task in tasks:
        VALIDATOR.validate(task)
