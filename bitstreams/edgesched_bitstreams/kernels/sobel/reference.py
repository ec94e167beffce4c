import numpy as np


def reference(image: np.ndarray, scale: float) -> np.ndarray:
    if not image.size:
        return np.zeros(image.shape)
    padded = np.pad(image.astype("float64"), 1, mode="edge")
    across, down = padded[:, 2:] - padded[:, :-2], padded[2:] - padded[:-2]
    gx = across[:-2] + 2 * across[1:-1] + across[2:]
    gy = down[:, :-2] + 2 * down[:, 1:-1] + down[:, 2:]
    return np.asarray(np.hypot(gx, gy) * scale)
