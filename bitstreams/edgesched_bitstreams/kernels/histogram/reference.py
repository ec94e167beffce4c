import numpy as np


def reference(data: np.ndarray) -> np.ndarray:
    return np.bincount(data, minlength=256)
