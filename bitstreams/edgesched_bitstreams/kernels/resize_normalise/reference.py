import numpy as np


def reference(
    image: np.ndarray, mean: np.ndarray, std: np.ndarray, scale: float, out_height: int, out_width: int
) -> np.ndarray:
    resized = _resized(_resized(image.astype("float64").T, out_height).swapaxes(1, 2), out_width)
    return np.asarray((resized * scale - mean[:, None, None]) / std[:, None, None])


def _resized(array: np.ndarray, count: int) -> np.ndarray:
    """Along the last axis. A pixel's value lies at its centre."""
    length = array.shape[-1]
    place = np.clip((np.arange(count) + 0.5) * length / max(count, 1) - 0.5, 0, length - 1)
    before = place.astype(int)
    share = place - before
    return np.asarray(
        array[..., before] * (1 - share) + array[..., np.minimum(before + 1, length - 1)] * share
    )
