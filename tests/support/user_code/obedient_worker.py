"""A model's `pre` function that makes its worker sleep or die on request."""

import os
import signal
import time

import numpy as np


def obey(raw):
    """A `pre` that sleeps for that many seconds, or dies."""
    if raw == b"die":
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(float(raw))
    return {"x": np.ones((1, 4), np.float32)}
