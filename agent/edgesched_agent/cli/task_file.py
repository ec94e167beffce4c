"""A task file, as JSON or TOML, turned into the body that the coordinator reads."""

import json
import re
from pathlib import PurePath
from typing import Any

from edgesched._errors import TaskError
from edgesched._spec import documents, limits

_LOOKS_LIKE_TOML = re.compile(r"""\s*+(?:#|\[\[?\s*+[A-Za-z_]|[\w"'.-]++\s*+=)""")


def read_task(name: str, gpu_model: str | None = None) -> bytes:
    """Raises TaskError, as the coordinator would."""
    try:
        task = _with_plain_fields(_parse(name))
        if gpu_model is not None and isinstance(needs := task.setdefault("needs", {}), dict):
            needs |= {"device_type": "gpu", "device_model": gpu_model}
        return _encode(task)
    except documents.TooLarge as error:
        advice = "store large inputs with `edgesched data put` and pass their ref"
        raise TaskError("too_large", f"{error}; {advice}") from None
    except ValueError as error:
        raise TaskError("invalid", str(error)) from None


def _parse(name: str) -> Any:
    text = documents.read_text(name, limits.MESSAGE_BYTES)
    if not text.strip():
        raise ValueError("it is empty")
    # The content decides, as it must for stdin. The name only picks whose syntax error to report.
    named_toml = PurePath(name).suffix.lower() == ".toml"
    if _LOOKS_LIKE_TOML.match(text) or (named_toml and not text.lstrip().startswith("{")):
        return documents.parse_toml(text)
    if text.count("[") + text.count("{") > limits.JSON_CONTAINERS:
        raise documents.TooLarge(f"it has over {limits.JSON_CONTAINERS:,} lists and objects")
    return documents.parse_json(text)


def _with_plain_fields(written: Any) -> dict[str, Any]:
    if not isinstance(written, dict):
        raise ValueError('a task is one object, such as {"kernel": ..., "args": [...]}')
    task = documents.with_plain_keys(written)
    if isinstance(needs := task.get("needs"), dict):
        task["needs"] = documents.with_plain_keys(needs)
    if isinstance(args := task.get("args"), list):
        task["args"] = [documents.with_plain_keys(arg) if isinstance(arg, dict) else arg for arg in args]
    if isinstance(inputs := task.get("inputs"), dict):  # their names are the model's, in its letter case
        task["inputs"] = {
            name: documents.with_plain_keys(arg) if isinstance(arg, dict) else arg
            for name, arg in inputs.items()
        }
    return task


def _encode(task: dict[str, Any]) -> bytes:
    def refuse(value: object) -> None:
        raise TaskError("invalid", f"a task cannot hold a date or time; put {value} in quotes")

    try:
        return json.dumps(task, separators=(",", ":"), default=refuse).encode()
    except RecursionError:
        raise ValueError(documents.TOO_DEEP) from None
