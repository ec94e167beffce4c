"""A real text-embedding model gives plain onnxruntime's outputs, whichever way it is called."""

import json
import sys

import numpy as np
import pytest
from huggingface_hub.errors import LocalEntryNotFoundError

from examples import search
from tests.mesh.test_manual import run_on
from tests.support import minilm
from tests.support.harness import ROOT, Site


@pytest.fixture(scope="module")
def plain():
    try:
        return minilm.plain_onnxruntime(minilm.download())
    except LocalEntryNotFoundError as error:
        pytest.skip(f"the Hugging Face hub cannot be reached: {error}")


@pytest.fixture(scope="module")
def served(plain, tmp_path_factory):
    """The example deploys it. `a` has no functions, and so no replica: what comes to it must travel on."""
    with Site(tmp_path_factory.mktemp("minilm")) as site:
        site.add("a", "--http-port=0")
        site.add("b", *minilm.FLAGS)
        site.ready()
        site.printed = run_on(
            site["a"], sys.executable, ROOT / "examples/search.py", "the belt is making a noise"
        )
        yield site


def test_the_search_example_finds_the_note_that_means_the_same(served):
    assert "The conveyor squeaks" in served.printed.splitlines()[0]


def test_every_way_in_gives_the_outputs_of_plain_onnxruntime(served, plain):
    texts = (search.NOTES[:1], search.NOTES, ["Größe, 温度 and noise. " * 20])
    with minilm.ways(served, "a") as ways:
        for inputs in map(search.tokenise, texts):
            expected = plain(inputs)
            for name, way in ways.items():
                # Another number of threads may add in another order.
                np.testing.assert_allclose(
                    way(inputs), expected, rtol=0, atol=1e-5, err_msg=name, strict=True
                )


def test_bare_text_gets_the_embedding_that_it_has_in_a_padded_batch(served, plain):
    inputs = search.tokenise(search.NOTES)
    assert not inputs["attention_mask"][-1].all()
    expected = search.mean_pooled(plain(inputs), inputs["attention_mask"])[-1]
    with served["a"].connect() as mesh:
        reply = mesh.model("minilm").call(search.NOTES[-1].encode())
    np.testing.assert_allclose(json.loads(reply), expected, atol=1e-5)
