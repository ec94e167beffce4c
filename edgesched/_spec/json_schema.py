"""The JSON Schema of a task, for editors and for services in other languages."""

from typing import Any, get_args

import msgspec

from edgesched._spec.dtypes import DTYPES, ITEM_BYTES
from edgesched._spec.kinds import KINDS, Traits
from edgesched._spec.schema import PARSED_TASK
from edgesched._spec.task import Mode
from edgesched._text import ACCOUNT_PATTERN, ID_PATTERN, REF_PATTERN

Schema = dict[str, Any]

_TASK = {
    **{traits.program_field: traits.description for traits in KINDS.values()},
    "id": "Unique for each service. Sending it again returns the same task. Default: a random one.",
    "kind": "What the task runs. Default: the kind that its other fields belong to.",
    "inputs": "A model's inputs, by name: each an argument, or a bare list or value.",
    "source": "OpenCL C. Without it, the kernel is the library's.",
    "options": "For the OpenCL compiler.",
    "global_size": "Work items, in 1 to 3 dimensions. A library kernel may work it out.",
    "local_size": "Work items in a group, in as many dimensions as global_size.",
    "args": "The arguments of a kernel or function, in order.",
    "needs": "Hard limits on where it runs.",
    "prefer": "Labels that make a node more likely.",
    "avoid": "Labels that make a node less likely.",
    "near": "The node that wants the result.",
    "after": "Ids of tasks, already submitted, that must succeed first.",
    "timeout_s": "The limit on one run. Default: 300; none for a command.",
    "deadline_ms": "The limit from submission to result.",
    "retries": "Reruns after a crash or a lost node. Default: 2; 0 for a command.",
    "requeue": "Whether it runs again after it is preempted. If false, it fails instead. Default: true.",
    "durable": "False skips the ledger: the task is faster, and dies with the coordinator.",
    "account": "Who pays: the service's own account, or one below it.",
    "priority": "Of one account's waiting tasks, a higher one goes first.",
    "min_runtime_s": "How long it is safe from preemption. Default: 3600. 0 asks for unallocated time.",
    "defer_s": "How long it may wait for cleaner or cheaper power.",
    "debug": "Jumps the queue, and is stopped at the policy's debug_runtime.",
    "env": "A command's variables.",
    "cwd": "A command's working folder, as an absolute path.",
    "gang_size": "On how many nodes a command runs at once.",
}
_ARGUMENT = {
    "mode": "Whether it is read, written, both, passed by value, or local memory.",
    "dtype": "The type of its elements. Only a model takes string, and ONNX's narrow types.",
    "shape": "Default: the way that data is nested, or else flat.",
    "data": "A value, or a list, flat or nested.",
    "base64": "Raw bytes: little endian, C order.",
    "ref": "Stored data, or TASK_ID/INDEX for an output of an earlier task.",
    "keep": "Leaves an output on its node, and returns its ref.",
}
_NEEDS = {
    "device_type": "Such as gpu, cpu or fpga.",
    "device_model": "Whole words of the device's model, such as A100; or several models, as A100|L4.",
    "device_id": "Such as node-1/gpu0.",
    "count": "A share of one device; for a command, also several.",
    "device_memory_bytes": "Memory to reserve on the device.",
    "memory_bytes": "Memory to reserve on the host.",
    "cpus": "Cores to reserve.",
    "node": "The one node that may run it.",
    "labels": "Labels that the node must have.",
}


def task_schema() -> Schema:
    """Types and bounds come from the parser's own structs. The rules between fields are added here."""
    parts = msgspec.json.schema_components([PARSED_TASK])[1]
    task = _described(parts["WrittenTask"], "An edgesched task", _TASK)
    argument = _described(parts["WrittenArg"], "An argument", _ARGUMENT)
    needs = _described(parts["Needs"], "What a task needs", _NEEDS)

    fields = task["properties"]
    fields["kind"]["enum"] = [*KINDS, None]
    fields["id"]["pattern"] = f"^{ID_PATTERN}$"
    fields["account"]["pattern"] = f"^{ACCOUNT_PATTERN}$"
    fields["cwd"]["pattern"] = "^/"
    fields["args"]["items"] = {"$ref": "#/$defs/Argument"}
    fields["inputs"]["additionalProperties"] = {
        "if": {"type": "object"},
        "then": {"$ref": "#/$defs/Argument", "properties": {"mode": {"const": "in"}}},
    }
    task["anyOf"] = [_of_kind(kind, traits) for kind, traits in KINDS.items()]
    task |= {"if": _given("source"), "then": _given("global_size")}

    fields = argument["properties"]
    fields["mode"]["enum"] = list(get_args(Mode))
    fields["dtype"]["enum"] = [*dict.fromkeys((*ITEM_BYTES, *DTYPES)), None]
    fields["ref"]["pattern"] = f"^({REF_PATTERN})$"
    contents = [{"required": ["data"]}, _given("base64"), _given("ref")]
    argument["allOf"] = [
        {
            "if": _has("mode", "out", "local"),
            "then": {"not": {"anyOf": contents}},
            "else": {"oneOf": contents},
        },
        {"if": _has("keep", True), "then": _has("mode", "out", "inout")},
    ]
    dialect = "https://json-schema.org/draft/2020-12/schema"
    return {"$schema": dialect, **task, "$defs": {"Argument": argument, "Needs": needs}}


def _described(struct: Schema, title: str, descriptions: dict[str, str]) -> Schema:
    properties = {
        name: {"description": descriptions[name], **field} for name, field in struct["properties"].items()
    }
    return {"title": title, "type": "object", "properties": properties, "additionalProperties": False}


def _given(field: str) -> Schema:
    return {"required": [field], "properties": {field: {"not": {"type": "null"}}}}


def _has(field: str, *values: object) -> Schema:
    return {"required": [field], "properties": {field: {"enum": list(values)}}}


def _of_kind(kind: str, traits: Traits) -> Schema:
    empty: Schema = {"enum": [None, "", [], {}]}
    program = traits.program_field
    properties = {field: empty for other in KINDS.values() if other is not traits for field in other.fields}
    properties |= {"kind": {"enum": [kind, None]}, program: {"not": empty}, "args": _arguments_of(traits)}
    return {"title": kind, "required": [program], "properties": properties}


def _arguments_of(traits: Traits) -> Schema:
    if traits.arguments == "values":
        modes = {"enum": ["in", "out", "value"]}
        return {"items": {"properties": {"mode": modes, "dtype": {"enum": [*ITEM_BYTES, None]}}}}
    if traits.arguments == "buffers":
        dtypes = [dtype for dtype in ITEM_BYTES if dtype != "json"]
        typed = {
            "properties": {"dtype": {"enum": [*dtypes, None]}},
            "anyOf": [_given("dtype"), _given("ref")],
        }
        return {"items": {**typed, "if": _has("mode", "out", "local"), "then": _given("shape")}}
    return {"maxItems": 0}
