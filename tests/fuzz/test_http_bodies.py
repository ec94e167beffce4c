import json
import math

import pytest

from edgesched._errors import TaskError
from edgesched._spec.dtypes import tensor_bytes, unpack_strings
from edgesched_agent.http.infer_reply import write_reply
from edgesched_agent.http.infer_request import json_size, parse_request
from tests.fuzz.mutation import draws, garbled, reshaped
from tests.fuzz.test_parsers import fuzz


def tensor(datatype, shape, **content):
    return {"name": datatype, "datatype": datatype, "shape": shape, **content}


REQUESTS = [
    ({"id": "1", "inputs": [tensor("FP32", [2, 2], data=[[1, math.nan], [-math.inf, 0.5]])]}, b""),
    ({"inputs": [tensor("BYTES", [2, 1], data=[['"['], ["é\\"]]), tensor("BOOL", [1], data=[True])]}, b""),
    ({"inputs": [tensor(kind, [3], data=[1, 2, 4]) for kind in ("BF16", "INT4", "FP8E5M2", "UINT64")]}, b""),
    (
        {
            "parameters": {"timeout": 5, "deadline_ms": 2.5, "binary_data_output": False},
            "inputs": [
                tensor("INT16", [2], parameters={"binary_data_size": 4}),
                tensor("BYTES", [1], parameters={"binary_data_size": 5}),
            ],
            "outputs": [{"name": "INT16", "parameters": {"binary_data": True}}],
        },
        b"\1\0\2\0\1\0\0\0x",
    ),
]


def check(message):
    """What is taken has the size that its shape says, and can be written back as a reply."""
    text, binary = message
    try:
        asked = parse_request(text + binary, json_size(str(len(text)), len(text + binary)))
        for one in asked.inputs:
            if one.dtype == "string":
                assert len(unpack_strings(one.data, "")) == math.prod(one.shape)
            else:
                assert len(one.data) == tensor_bytes(one.dtype, one.shape)
        body, json_bytes = write_reply("m", 1, asked, asked.inputs)
    except TaskError as error:
        assert error.code in ("invalid", "too_large") and error.message.isprintable()
        return False
    for output in json.loads(body[:json_bytes])["outputs"]:
        assert "parameters" in output or len(output["data"]) == math.prod(output["shape"])
    return True


def test_requests():
    def message(draw):
        request, binary = draw.choice(REQUESTS)
        text = json.dumps(reshaped(draw, request, binary=False)).encode()
        return garbled(draw, text), binary and garbled(draw, binary)

    assert all(check((b"\xef\xbb\xbf" + json.dumps(one).encode(), binary)) for one, binary in REQUESTS)
    fuzz(check, map(message, draws(4000)))


@pytest.mark.parametrize(
    "text",
    [
        b'{"inputs": [{"name": "x", "datatype": "INT8", "shape": [1], "data": %b}]}' % (b"[" * n + b"]" * n)
        for n in (40, 100_000)
    ]
    + [b'{"inputs": [], "outputs": [%b]}' % b",".join(b'{"name": "%d"}' % n for n in range(5000))],
    ids=["deep", "deeper than the stack", "too many outputs"],
)
def test_requests_that_cost_a_decoder_dear(text):
    assert not check((text, b""))
