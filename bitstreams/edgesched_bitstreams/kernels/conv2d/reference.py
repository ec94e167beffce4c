import numpy as np


def reference(image: np.ndarray, weights: np.ndarray, height: int, width: int) -> np.ndarray:
    padded = np.pad(image.astype("float64"), [(size // 2, size // 2) for size in weights.shape])
    out = np.zeros((height, width))
    for (row, column), weight in np.ndenumerate(weights):
        out += weight * padded[row : row + height, column : column + width]
    return out
