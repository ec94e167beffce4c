"""Seeded changes to valid messages: first to their structure, then to their bytes."""

import copy
import math
import os
import random

import msgpack

# EDGESCHED_FUZZ=200 makes every test here run 200 times as long. A failure shows the input.
SCALE = int(os.environ.get("EDGESCHED_FUZZ", "1"))

_ODD = [
    *(None, True, False, 0, 1, -1, 2, 255, 2**31, 2**62, 2**63 - 1, 2**64 - 1, -(2**63)),
    *(0.0, 0.5, -0.0, 1e-320, 1e39, 1e308, math.inf, -math.inf, math.nan),
    *(
        "",
        " ",
        "\0",
        "é",
        "\U0001f600",
        "x" * 300,
        "../x",
        "NaN",
        "1",
        "=",
        "AAAA",
        "t/0",
        "data-" + "0" * 32,
    ),
    *("json", "bytes", "bool", "float16", "complex64", "uint64", "out", "inout", "local", "value", "stored"),
    *([], [[]], [[], []], [0], [0, 2**62, 2**62], [1, [2]], [1] * 70, {}, {"": {}}, {"a": "b"}),
]
_ODD_IN_MSGPACK = [b"", b"{", b"\xff", bytes(8), {1: 2}, msgpack.ExtType(1, b"x"), msgpack.Timestamp(2**62)]


def draws(count):
    return (random.Random(seed) for seed in range(count * SCALE))


def reshaped(draw, value, binary=True):
    root = [copy.deepcopy(value)]
    for _ in range(draw.choice([1, 1, 1, 2, 3])):
        places = list(_places(root))
        owner, key = draw.choice(places)
        donor, donor_key = draw.choice(places)
        move = draw.random()
        if move < 0.1 and owner is not root:
            del owner[key]
        elif move < 0.25:
            owner[donor_key if isinstance(owner, dict) and isinstance(donor, dict) else key] = copy.deepcopy(
                donor[donor_key]
            )
        else:
            owner[key] = copy.deepcopy(draw.choice(_ODD + _ODD_IN_MSGPACK if binary else _ODD))
    return root[0]


def garbled(draw, payload):
    data = bytearray(payload)
    for _ in range(draw.choice([0, 0, 0, 1, 2, 5])):
        at = draw.randrange(len(data) + 1)
        data[at : at + draw.choice([0, 1, 1, 4, 1000])] = draw.randbytes(draw.choice([0, 1, 1, 4]))
    return bytes(data)


def _places(owner):
    for key in list(owner) if isinstance(owner, dict) else range(len(owner)):
        yield owner, key
        if isinstance(owner[key], dict | list):
            yield from _places(owner[key])
