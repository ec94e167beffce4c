"""The demo's image, its filter, and both as characters."""

import numpy as np
from numpy.typing import NDArray

Image = NDArray[np.float32]

EDGE_FILTER: Image = np.array([[-1, -1, -1], [-1, 8, -1], [-1, -1, -1]], np.float32)
_HEIGHT, _WIDTH = 720, 1296
_ROWS, _COLUMNS = 10, 36
_SHADES = " .:-=+*#%@"


def make_image() -> Image:
    """A disc and a square."""
    y, x = np.ogrid[:_HEIGHT, :_WIDTH]
    disc = np.hypot(y - 360, x - 340) < 275
    square = (abs(y - 360) < 240) & (abs(x - 990) < 240)
    return np.asarray(disc + 0.6 * square, np.float32)


def filtered_by_numpy(image: Image, weights: Image) -> Image:
    """What the library's conv2d computes: zeros surround the image."""
    padded = np.pad(image, [(extent // 2, extent // 2) for extent in weights.shape])
    total = np.zeros_like(image)
    for (row, column), weight in np.ndenumerate(weights):
        total += weight * padded[row : row + image.shape[0], column : column + image.shape[1]]
    return total


def side_by_side(before: Image, after: Image) -> list[str]:
    rows = zip(_sketch(before), _sketch(after), strict=True)
    return [
        f"{left}{' -> ' if index == _ROWS // 2 else '':4}{right}".rstrip()
        for index, (left, right) in enumerate(rows)
    ]


def _sketch(image: Image) -> list[str]:
    blocks = abs(image).reshape(_ROWS, _HEIGHT // _ROWS, _COLUMNS, _WIDTH // _COLUMNS).mean(axis=(1, 3))
    levels = np.ceil(blocks / blocks.max() * (len(_SHADES) - 1)).astype(int)
    return ["".join(_SHADES[level] for level in row) for row in levels]
