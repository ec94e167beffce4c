"""Searches maintenance notes by meaning, with the text-embedding model all-MiniLM-L6-v2 from Hugging Face.

From the repository's root, with `tokenizers` (1.0 or later) and `huggingface_hub` installed:

    edgesched agent --function tokenise=examples.search:pre --function pool=examples.search:post
    python examples/search.py "the belt is making a noise"

The two functions let a caller with no tokenizer send bare text, and get its embedding as a JSON list:
with `model.call`, as below, or over MQTT on infer/SERVICE/minilm/CLIENT.
"""

import json
import sys
from functools import cache

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import CompiledTokenizer, Padding, Tokenizer, Truncation

import edgesched

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MOST_TOKENS = 256
NOTES = [
    "The conveyor squeaks when its rollers need grease.",
    "Replace the camera's lens cover if pictures look foggy.",
    "After a power cut, reset the breaker before restarting the press.",
    "Coolant on the floor usually means a cracked hose.",
    "Visitors must sign in and wear safety glasses.",
]


@cache
def tokenizer() -> CompiledTokenizer:
    return Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()


def tokenise(texts: list[str]) -> dict[str, np.ndarray]:
    """Padded to the longest."""
    encodings = tokenizer().encode_batch(texts, padding=Padding(), truncation=Truncation(MOST_TOKENS))
    return {
        "input_ids": np.array([one.ids for one in encodings], np.int64),
        "attention_mask": np.array([one.attention_mask for one in encodings], np.int64),
        "token_type_ids": np.array([one.type_ids for one in encodings], np.int64),
    }


def mean_pooled(states: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """One vector of length 1 for each text, from those of its tokens. Padding does not count."""
    sums = (states * mask[..., np.newaxis].astype(states.dtype)).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def pre(text: bytes) -> dict[str, np.ndarray]:
    return tokenise([text.decode()])


def post(outputs: dict[str, np.ndarray]) -> np.ndarray:
    states = outputs["last_hidden_state"]
    return mean_pooled(states, np.ones(states.shape[:2]))[0]  # one text has no padding


def main(question: str) -> None:
    with edgesched.connect() as mesh:
        mesh.deploy("minilm", hf_hub_download(REPOSITORY, "onnx/model.onnx"), pre="tokenise", post="pool")
        model = mesh.model("minilm")
        inputs = tokenise(NOTES)
        notes = mean_pooled(model.infer(inputs)["last_hidden_state"], inputs["attention_mask"])
        likeness = notes @ json.loads(model.call(question.encode()))
    for index in np.argsort(-likeness)[:3]:
        print(f"{likeness[index]:.2f}  {NOTES[index]}")


if __name__ == "__main__":
    main(" ".join(sys.argv[1:]) or "the belt is making a noise")
