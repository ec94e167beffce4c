"""What the tests register with their pools."""

import asyncio
import ctypes
import os
import resource
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np


def pid():
    return os.getpid()


def echo(*values):
    return values


def evaluate(expression, *values):
    return eval(expression, {"np": np, "os": os, "sys": sys, "values": values})


def increment(array):
    array += 1
    return array


async def loop_id():
    await asyncio.sleep(0)
    return id(asyncio.get_running_loop())


def divide(a, b):
    return a / b


def chatter():
    print("\0\0\0\1 not a message" * 100)
    os.write(1, b"\xff" * 100)
    return sys.stdin.read()


def segfault():
    ctypes.memset(0, 0, 1)


def die_leaving_a_child():
    if os.fork() == 0:
        signal.alarm(60)
        signal.pause()
    os.kill(os.getpid(), signal.SIGKILL)


def hold(path):
    """Connects to the test and waits for its word, with a child that keeps the connection open too."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(path)
        child = subprocess.Popen(["sleep", "110"], stdin=connection)
        connection.sendall(b"%10d" % os.getpid())
        connection.recv(1)
        child.kill()
        child.wait()
    return os.getpid()


def outgrow_the_disk(fatal):
    """The second output passes the limit, and with `fatal` that kills the worker while it writes."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL if fatal else signal.SIG_IGN)
    return bytes(10), bytes(2000)


def count_and_crash(path):
    with Path(path).open("a") as file:
        file.write("x")
    segfault()


NOT_CALLABLE = 7
