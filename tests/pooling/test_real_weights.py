"""Published models against sentence-transformers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.pooling.texts import TRUNCATE, embed, score, start, texts

PASSAGES = [
    "Berlin has about 3.7 million inhabitants, more than any other German city.",
    "Sourdough needs a warm place to rise.",
    "  Naïve CAFÉ owners\tin 서울 😀 ",
    "",
    *texts([600]),
]


@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"])
def test_embeddings_are_those_of_sentence_transformers(name):
    expected = SentenceTransformer(name, device="cpu").encode(PASSAGES, batch_size=1)
    for engine_args, least in (
        ({"dtype": "float32"}, 0.999999),
        ({"dtype": "auto"}, 0.99999),
        # Rounding errors cancel over a text's tokens, so they weigh most in the empty one.
        ({"dtype": "auto", "quantization": "int8"}, [0.9995 if it else 0.999 for it in PASSAGES]),
    ):
        with start(name, **engine_args) as llm:
            found = embed(llm, PASSAGES, **TRUNCATE)
        assert_allclose(np.linalg.norm(found, axis=1), 1, atol=1e-5)
        assert ((found * expected).sum(1) > least).all()


def test_scores_are_those_of_sentence_transformers():
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "How many people live in Berlin?"
    pairs = [(query, each) for each in PASSAGES]
    expected = CrossEncoder(name, device="cpu").predict(pairs, batch_size=1)
    for engine_args, tolerance in (
        ({"dtype": "float32"}, 1e-4),
        ({"dtype": "auto"}, 1e-2),
        ({"dtype": "auto", "quantization": "int8"}, 0.15),
    ):
        with start(name, **engine_args) as llm:
            assert_allclose(score(llm, query, PASSAGES, **TRUNCATE), expected, atol=tolerance)
