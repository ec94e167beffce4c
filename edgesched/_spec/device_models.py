"""Whether a device is of the model that a user wrote, such as "A100" for "NVIDIA A100-SXM4-80GB"."""

import re
from functools import lru_cache
from itertools import pairwise

_WORD = re.compile(r"[^\W_]+(?:[.+][^\W_]+)*")  # "1g.10gb" is one
_SUFFIXES = ("ti", "super", "xt", "xtx", "gre", "laptop")  # an RTX 3080 Ti is no RTX 3080


def model_words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def is_slice(model: str) -> bool:
    """Of a card that NVIDIA's MIG has divided."""
    return "mig" in model_words(model)


@lru_cache(4096)
def matches_model(wanted: str, model: str) -> bool:
    """Each word of `wanted` is a whole word of `model`, in any letter case. "A100|L4" takes either."""
    return any(_matches(model_words(one), model_words(model)) for one in wanted.split("|"))


def _matches(wanted: list[str], words: list[str]) -> bool:
    joined = {first + second: (first, second) for first, second in pairwise(words)}  # as in "RTX4090"
    named = {word for one in wanted for word in joined.get(one, (one,))}
    if not named or not named.issubset(words):
        return False
    if "mig" in words and named.isdisjoint(words[words.index("mig") :]):
        return False
    return all(after in named for word, after in pairwise(words) if word in named and after in _SUFFIXES)
