"""Reads a machine's status lamp from a camera's JPEG. README.md, beside this file, says how to run it.

The model is not a pretrained one: this program fits it, with numpy, to pictures that it draws.
"""

import io
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

COLOURS = {"off": (70, 70, 70), "green": (40, 220, 70), "amber": (250, 180, 20), "red": (235, 35, 35)}
LABELS = list(COLOURS)
SIZE, FILTERS, EXAMPLES = 32, 96, 800


def pre(jpeg: bytes) -> dict[str, np.ndarray]:
    picture = Image.open(io.BytesIO(jpeg), formats=["JPEG"])
    picture.draft("RGB", (SIZE, SIZE))  # decodes at a fraction of the size, which is far quicker
    pixels = np.asarray(picture.convert("RGB").resize((SIZE, SIZE)), np.float32) / 255
    return {"picture": pixels[np.newaxis]}


def post(outputs: dict[str, np.ndarray]) -> str:
    return LABELS[int(outputs["scores"][0].argmax())]


def photograph(label: str, random: np.random.Generator) -> bytes:
    """A lamp of any size, somewhere on a noisy wall, in any light."""
    wall = random.uniform(20, 120) + random.uniform(-12, 12, 3) + random.normal(0, 8, (120, 160, 3))
    picture = Image.fromarray(wall.clip(0, 255).astype(np.uint8))
    x, y, radius = random.uniform(25, 135), random.uniform(25, 95), random.uniform(10, 24)
    colour = (np.array(COLOURS[label]) * random.uniform(0.75, 1) + random.normal(0, 6, 3)).clip(0, 255)
    ImageDraw.Draw(picture).circle((x, y), radius, fill=tuple(map(int, colour)))
    picture.save(jpeg := io.BytesIO(), "JPEG", quality=70)
    return jpeg.getvalue()


def fit(random: np.random.Generator) -> dict[str, np.ndarray]:
    """Random colour filters, the strongest response of each in the picture, and a ridge regression."""
    filters, offsets = random.normal(0, 2, (3, FILTERS)), random.normal(0, 0.5, FILTERS)
    answers = random.integers(len(LABELS), size=EXAMPLES)
    pictures = (pre(photograph(LABELS[answer], random))["picture"] for answer in answers)
    features = np.array([(picture @ filters + offsets).max((0, 1, 2)).clip(0) for picture in pictures])
    targets = np.eye(len(LABELS))[answers]
    weights = np.linalg.solve(features.T @ features + 0.01 * np.eye(FILTERS), features.T @ targets)
    return {"filters": filters, "offsets": offsets, "weights": weights}


def save(weights: dict[str, np.ndarray], path: Path) -> None:
    import onnx  # only this needs it; a node does not

    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        lamp (float[n, {SIZE}, {SIZE}, 3] picture) => (float[n, {len(LABELS)}] scores) {{
            mixed = MatMul(picture, filters)
            responses = Add(mixed, offsets)
            strongest = ReduceMax<axes = [1, 2], keepdims = 0>(responses)
            features = Relu(strongest)
            scores = MatMul(features, weights)
        }}""")
    for name, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype(np.float32), name))
    onnx.save(model, path)


if __name__ == "__main__":
    folder, random = Path(sys.argv[1]), np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    save(fit(random), folder / "lamp.onnx")
    for label in LABELS:
        (folder / f"{label}.jpg").write_bytes(photograph(label, random))
    print(f"Wrote lamp.onnx to {folder}, and a new picture of each lamp")
