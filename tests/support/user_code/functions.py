"""What the test agents register with --function."""

import os
import time
from pathlib import Path


def echo(*args):
    return args


def pid():
    return os.getpid()


def hold(folder, name):
    """Says that it has started, and runs until the test lets it go."""
    with (Path(folder) / f"{name}.started").open("a") as file:
        file.write(f"{os.getpid()}\n")
    deadline = time.monotonic() + 60
    while not (Path(folder) / f"{name}.go").exists() and time.monotonic() < deadline:
        time.sleep(0.005)
    return name


def hold_rows(folder, rows):
    hold(folder, "rows")
    return rows


def fail(message):
    raise ValueError(message)


def filled(number, size_bytes):
    return number.to_bytes(4) * (size_bytes // 4)


def total(*parts):
    return sum(int.from_bytes(part[-4:]) for part in parts)


def size(value):
    return len(value)


def zeros(count):
    return bytes(count)


def nap(seconds):
    time.sleep(seconds)


def sign(path, name):
    time.sleep(0.2)
    with Path(path).open("a") as file:
        file.write(f"{name}\n")


def die():
    os.kill(os.getpid(), 9)
