import numpy as np


def reference(signal: np.ndarray, taps: np.ndarray, n: int) -> np.ndarray:
    return np.convolve(signal.astype("float64"), taps)[:n] if n and taps.size else np.zeros(n)
