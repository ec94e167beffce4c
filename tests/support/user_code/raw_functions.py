"""`pre` and `post` functions for test_runtime.py."""

import numpy as np


def numbers(raw):
    return np.array([raw.split()], np.float32)


async def total(outputs):
    return {"total": outputs["y"].sum()}


def label(outputs):
    return "größer"


def unsendable(outputs):
    return object()


def doubled_in_place(outputs):
    for array in outputs.values():
        array *= 2
    return [array.flat[0] for array in outputs.values()]
