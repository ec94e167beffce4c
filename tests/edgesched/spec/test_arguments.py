"""The short way for the SDK's arrays decides as the full check does."""

from itertools import product

import msgspec

from edgesched._errors import TaskError
from edgesched._spec import arguments

FIELDS = {
    "mode": ["in", "value", "inout", "out", "IN"],
    "dtype": ["int16", "bytes", "json", None],
    "shape": [[2], [], [3], [0], 2, None],
    "data": [b"1234", b"12", b"", [1, 2]],
}
MORE = [{}, {"keep": True}, {"ref": "t/0"}, {"base64": ""}]


def outcomes():
    for form, more, *values in product(["buffers", "values"], MORE, *FIELDS.values()):
        text = msgspec.msgpack.encode(dict(zip(FIELDS, values, strict=True)) | more)
        written = arguments.read_fields(text, arguments.WrittenArg, True)
        try:
            yield msgspec.msgpack.encode(arguments.check_argument(written, "args[0]", form, True))
        except TaskError as error:
            yield error.message


def test_the_short_way_changes_no_argument_and_no_error(monkeypatch):
    with_it = list(outcomes())
    monkeypatch.setattr(arguments, "_plain_input", lambda written: None)
    assert with_it == list(outcomes())
