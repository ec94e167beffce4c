"""A task as users write it, in JSON or msgpack, checked once and turned into a `Task`."""

import codecs
import contextlib
import math
import secrets
from operator import attrgetter
from typing import Annotated, Any, cast

import msgspec
from msgspec import Meta, Raw, Struct

from edgesched._errors import TaskError
from edgesched._spec import json_text, limits
from edgesched._spec.arguments import (
    WrittenArg,
    check_argument,
    check_input,
    input_place,
    read_fields,
    read_input,
)
from edgesched._spec.documents import validation_message
from edgesched._spec.kinds import KINDS
from edgesched._spec.task import NO_NEEDS, Arg, Input, Labels, Needs, Task
from edgesched._text import ID_RULE, is_account, is_task_id, quoted, size_text, suggestion

_Name = Annotated[str, Meta(min_length=1, max_length=255)]
_Extent = Annotated[int, Meta(ge=1, le=2**62)]
_Range = Annotated[tuple[_Extent, ...], Meta(min_length=1, max_length=3)] | _Extent | None
_Duration = Annotated[float, Meta(gt=0, le=1e12)]
_Span = Annotated[float, Meta(ge=0, le=1e12)]


class WrittenTask(Struct, forbid_unknown_fields=True):
    id: str | None = None
    kind: _Name | None = None
    kernel: _Name | None = None
    function: _Name | None = None
    model: _Name | None = None
    inputs: Annotated[dict[str, Raw], Meta(max_length=limits.ARGS)] | None = None
    source: str | None = None
    options: str | Annotated[tuple[str, ...], Meta(max_length=1024)] = ()
    global_size: _Range = None
    local_size: _Range = None
    args: Annotated[tuple[WrittenArg, ...], Meta(max_length=limits.ARGS)] = ()
    needs: Needs = NO_NEEDS
    prefer: Labels = {}
    avoid: Labels = {}
    near: _Name | None = None
    after: Annotated[tuple[_Name, ...], Meta(max_length=limits.AFTER)] = ()
    timeout_s: _Duration | None = None
    deadline_ms: _Duration | None = None
    retries: Annotated[int, Meta(ge=0, le=limits.RETRIES)] | None = None
    requeue: bool = True
    durable: bool = True
    account: _Name | None = None
    priority: Annotated[int, Meta(ge=-(2**31), le=2**31 - 1)] = 0
    min_runtime_s: _Span | None = None
    defer_s: _Span = 0.0
    debug: bool = False
    argv: tuple[str, ...] | None = None
    env: dict[str, str] | None = None
    cwd: str | None = None
    gang_size: Annotated[int, Meta(ge=1, le=limits.GANG_SIZE)] | None = None


class _Identified(Struct):
    id: str


class _FoundId(Exception):
    """Raised by a decoder's hook as it meets the id, so that nothing after that has to be well-formed."""


class _UpToId(Struct):
    id: _FoundId


# With the program field of any kind whose own is not declared above.
PARSED_TASK = cast(
    type[WrittenTask],
    msgspec.defstruct(
        "WrittenTask",
        [
            (traits.program_field, _Name | None, None)
            for traits in KINDS.values()
            if traits.program_field not in WrittenTask.__struct_fields__
        ],
        bases=(WrittenTask,),
    ),
)
_MALFORMED = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_MASKED_QUOTES = 40_000  # masking takes a step for each string, and an id must be found quickly
_DEFAULTS = Task("", "", "")
_OWNERS = {field: kind for kind, traits in KINDS.items() for field in traits.fields}
_FOREIGN = {kind: [field for field, owner in _OWNERS.items() if owner != kind] for kind in KINDS}
_FOREIGN_VALUES = {kind: attrgetter(*fields) for kind, fields in _FOREIGN.items()}


def new_id() -> str:
    return secrets.token_hex(8)


def is_msgpack(payload: bytes) -> bool:
    """A msgpack map starts with a byte that no JSON text does."""
    return payload[:1] >= b"\x80" and not payload.startswith(codecs.BOM_UTF8)


def parse_task(payload: bytes, default_id: str) -> Task:
    if len(payload) > limits.MESSAGE_BYTES:
        raise TaskError(
            "too_large",
            f"the task is {size_text(len(payload))} and the limit is {size_text(limits.MESSAGE_BYTES)}; "
            "store large inputs with `edgesched data put` and pass their ref",
        )
    binary = is_msgpack(payload)
    try:
        return _check(_read(payload, binary), default_id, binary)
    except msgspec.ValidationError as error:
        raise TaskError("invalid", _reword(error, PARSED_TASK)) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise TaskError("invalid", f"malformed {'msgpack' if binary else 'JSON'}: {error}") from None
    except RecursionError:
        raise TaskError("invalid", f"the task is nested more than {limits.NESTING} levels deep") from None


def _read(payload: bytes, binary: bool) -> WrittenTask:
    text = payload if binary else payload.removeprefix(codecs.BOM_UTF8)
    try:
        return read_fields(text, PARSED_TASK, binary)
    except msgspec.DecodeError as error:
        if binary or isinstance(error, msgspec.ValidationError) or not json_text.has_not_finite(text):
            raise
    return read_fields(json_text.mask_not_finite(text), PARSED_TASK, binary)


def readable_id(payload: bytes) -> str | None:
    """The id in a message that is well-formed at least up to there, so that its sender gets the answer."""
    if is_msgpack(payload):
        found = _decode_id(payload, msgspec.msgpack)
    else:
        text = payload.removeprefix(codecs.BOM_UTF8)
        found = _decode_id(text, msgspec.json)
        if not found and json_text.has_not_finite(text) and text.count(b'"') <= _MASKED_QUOTES:
            found = _decode_id(json_text.mask_not_finite(text), msgspec.json)
    return found if is_task_id(found) else None


def _decode_id(payload: bytes, codec: Any) -> str:
    def stop(kind: type, value: str) -> None:
        raise _FoundId(value)

    try:
        return str(codec.decode(payload, type=_Identified).id)
    except msgspec.ValidationError:  # so the hook is never given an id that is a huge list
        return ""
    except _MALFORMED:
        try:
            with contextlib.suppress(*_MALFORMED):
                codec.decode(payload, type=_UpToId, dec_hook=stop)
        except _FoundId as found:
            return str(found)
    return ""


def _reword(error: msgspec.ValidationError, kind: type[Struct], within: str = "") -> str:
    message = validation_message(error, kind, within, noun="field")
    if message.startswith("args[") and "]: unknown field" in message and "did you" not in message:
        message += '. To pass a dict to a function, write {"data": {...}}'
    return f"the task: {message}" if message.startswith("expected") else message


def _check(written: WrittenTask, default_id: str, binary: bool) -> Task:
    if written.id is not None and not is_task_id(written.id):
        raise TaskError("invalid", f"id {quoted(written.id)} must be {ID_RULE}")
    if written.account is not None and not is_account(written.account):
        raise TaskError("invalid", f"account {quoted(written.account)} must be names joined by '/'")
    kind = _kind(written)
    traits = KINDS[kind]
    program = _check_argv(written) if traits.arguments == "argv" else getattr(written, traits.program_field)
    if program is None:
        raise TaskError("invalid", f"a task of kind {kind} needs the field {traits.program_field!r}")
    global_size, local_size = _ranges(written)
    if written.source is not None and len(written.source) > limits.SOURCE_BYTES:
        raise TaskError("too_large", f"source is over the limit of {size_text(limits.SOURCE_BYTES)}")
    needs = written.needs
    if needs.device_type is not None and not needs.device_type.islower():
        needs = msgspec.structs.replace(needs, device_type=needs.device_type.lower())
    inputs: tuple[Input, ...] = ()
    if traits.arguments == "inputs":
        inputs, args = _inputs(written, binary)
    else:
        form = traits.arguments
        args = tuple([check_argument(arg, f"args[{i}]", form, binary) for i, arg in enumerate(written.args)])
    if written.debug and (written.defer_s or written.min_runtime_s == 0):
        raise TaskError("invalid", "a debug task cannot also be deferred, or ask for unallocated time")
    timeout_s = written.timeout_s or traits.timeout_s
    retries = traits.retries if written.retries is None else written.retries
    min_runtime_s = written.min_runtime_s
    if min_runtime_s is None or min_runtime_s == _DEFAULTS.min_runtime_s:
        min_runtime_s = _DEFAULTS.min_runtime_s
    return Task(
        id=written.id or default_id,
        kind=kind,
        entry=program,
        source=written.source and written.source.removeprefix("\ufeff"),
        options=_options(written.options),
        global_size=global_size,
        local_size=local_size,
        args=args,
        # An encoder leaves out only the default object itself, and equal tasks must encode alike.
        needs=NO_NEEDS if needs == NO_NEEDS else needs,
        prefer=written.prefer,
        avoid=written.avoid,
        near=written.near,
        after=written.after,
        timeout_s=_DEFAULTS.timeout_s if timeout_s == _DEFAULTS.timeout_s else timeout_s,
        deadline_ms=written.deadline_ms,
        retries=retries,
        requeue=written.requeue,
        durable=written.durable,
        account=written.account,
        priority=written.priority,
        inputs=inputs,
        min_runtime_s=min_runtime_s,
        defer_s=written.defer_s or _DEFAULTS.defer_s,
        debug=written.debug,
        argv=written.argv or (),
        env=written.env or {},
        cwd=written.cwd,
        gang_size=written.gang_size or 1,
    )


def _check_argv(written: WrittenTask) -> str | None:
    """Checks a command line, with its variables and folder. Returns the program."""
    argv, env, count = written.argv or (), written.env or {}, written.needs.count or 1
    texts = {"argv": argv, "env": (*env, *env.values()), "cwd": (written.cwd or "",)}
    if sum(len(text.encode()) + 1 for some in texts.values() for text in some) > limits.COMMAND_BYTES:
        raise TaskError(
            "too_large", f"argv, env and cwd are over the limit of {size_text(limits.COMMAND_BYTES)}"
        )
    for field, some in texts.items():
        if "\0" in "".join(some):
            raise TaskError("invalid", f"{field} must not contain a NUL character")
    if written.args:
        raise TaskError("invalid", "a task of kind command takes 'argv', and no 'args'")
    if argv and not argv[0]:
        raise TaskError("invalid", "argv[0] is empty; it must name a program")
    for name in env:
        if not name or "=" in name:
            raise TaskError("invalid", f"env: {quoted(name)} cannot name a variable")
    if written.cwd is not None and not written.cwd.startswith("/"):
        raise TaskError("invalid", f"cwd {quoted(written.cwd)} must be an absolute path")
    if count > 1 and count != int(count):
        raise TaskError("invalid", f"needs.count is {count:g}; above 1 it must be a whole number")
    return argv[0][:255] if argv else None


def _inputs(written: WrittenTask, binary: bool) -> tuple[tuple[Input, ...], tuple[Arg, ...]]:
    """In the order of their names, so that the order they were written in makes no other task."""
    if written.args:
        raise TaskError("invalid", "a task of kind model takes 'inputs', by name, and no 'args'")
    for field in ("count", "device_memory_bytes", "memory_bytes", "cpus"):
        if getattr(written.needs, field):
            raise TaskError("invalid", f"needs.{field}: a model task reserves nothing; its replica does")
    checked = []
    for name, given in sorted((written.inputs or {}).items()):
        try:
            checked.append(check_input(name, read_input(given, binary), binary))
        except msgspec.ValidationError as error:
            raise TaskError("invalid", _reword(error, WrittenArg, input_place(name))) from None
    return tuple([named for named, _ in checked]), tuple([arg for _, arg in checked])


def _kind(written: WrittenTask) -> str:
    if written.kind:
        kind = written.kind.lower()
        if kind not in KINDS:
            raise TaskError("invalid", f"unknown kind {quoted(kind)}{suggestion(kind, KINDS)}")
    else:
        named = [kind for kind, traits in KINDS.items() if getattr(written, traits.program_field) is not None]
        kind = named[-1] if named else next(iter(KINDS))
    if any(_FOREIGN_VALUES[kind](written)):
        field = next(field for field in _FOREIGN[kind] if getattr(written, field))
        raise TaskError("invalid", f"the field {field!r} belongs to kind {_OWNERS[field]}, not {kind}")
    return kind


def _ranges(written: WrittenTask) -> tuple[tuple[int, ...] | None, tuple[int, ...] | None]:
    whole = (written.global_size,) if isinstance(written.global_size, int) else written.global_size
    group = (written.local_size,) if isinstance(written.local_size, int) else written.local_size
    if whole is None:
        if written.source is not None:
            raise TaskError("invalid", "a task with source needs a global_size, such as [1024]")
    elif math.prod(whole) >= 2**63:
        raise TaskError("too_large", f"global_size {list(whole)} is more than 2^63 work items")
    elif group is not None and len(group) != len(whole):
        raise TaskError(
            "invalid", f"local_size {list(group)} and global_size {list(whole)} differ in dimensions"
        )
    return whole, group


def _options(options: str | tuple[str, ...]) -> tuple[str, ...]:
    if not options:
        return ()
    if sum(map(len, [options] if isinstance(options, str) else options)) > 64 * limits.KIB:
        raise TaskError("too_large", "options are over the limit of 64 KiB")
    if "\0" in "".join(options):
        raise TaskError("invalid", "options must not contain a NUL character")
    # The driver does its own splitting, so quotes must reach it as they were written.
    return (options,) if isinstance(options, str) else tuple(options)
