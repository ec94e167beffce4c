"""The check of answers that the comparison with other systems relies on."""

import numpy as np
import pytest

from benchmarks.peers.driver import _rate, from_futures


def test_a_rate_counts_only_if_each_call_gets_its_own_answer():
    array, sent = np.ones((1, 16), np.float32), []
    assert _rate(from_futures(lambda one: one, lambda one: one), array, 100)
    with pytest.raises(AssertionError, match="99 wrong answers"):
        _rate(from_futures(sent.append, lambda _: sent[0]), array, 100)
