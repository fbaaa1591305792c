"""The tokenizer that is built from tokenizer.model, against the sentencepiece library."""

import random

import pytest
import sentencepiece

from snugllm.config import ModelFiles
from snugllm.errors import ModelError
from snugllm.text.sentencepiece import load_sentencepiece
from tests.checkpoints.internvl import train_sentencepiece

FRAGMENTS = [
    *["the", "quick", "picture", "describes", "weights", "Memory", "eee", "there"],
    *[" ", " ", " ", "  ", "     ", "\n", "\t", ".", "12", "é", "记忆", "🙂", "<table>", "ﬁ"],
]


def load(folder, model):
    (folder / "tokenizer.model").write_bytes(model)
    return load_sentencepiece(ModelFiles(str(folder)))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"add_dummy_prefix": True},
        {"add_dummy_prefix": True, "user_defined_symbols": []},
        {"remove_extra_whitespaces": True, "normalization_rule_name": "nmt_nfkc"},
    ],
)
def test_ids_and_text_match(tmp_path, settings):
    model = train_sentencepiece(**settings)
    ours, reference = load(tmp_path, model), sentencepiece.SentencePieceProcessor(model_proto=model)
    choose = random.Random(0).choices
    for length in range(300):
        text = "".join(choose(FRAGMENTS, k=length % 17))
        ids = reference.encode(text)
        assert ours.encode(text).ids == [reference.bos_id(), *ids], text
        assert ours.decode(ids) == reference.decode(ids)


def test_added_tokens_take_over_pieces_and_extend_the_vocabulary(tiny):
    tokenizer = load_sentencepiece(ModelFiles(str(tiny("internvl"))))
    ids = tokenizer.encode("<|im_start|>t<img><IMG_CONTEXT></img><|im_end|></s>").ids
    assert ids == [1, 4, tokenizer.token_to_id("t"), 509, 511, 510, 3, 2]
    assert tokenizer.decode(ids) == "t"
    assert tokenizer.get_vocab_size() == 512


def test_a_damaged_model_is_named(tmp_path):
    whole = train_sentencepiece()
    for data in (b"", whole[:1000], b"version https://git-lfs", whole[::-1]):
        with pytest.raises(ModelError, match=r"tokenizer\.model is not a sentencepiece model"):
            load(tmp_path, data)


def test_a_unigram_model_is_refused_with_the_cure(tmp_path):
    with pytest.raises(ModelError, match=r"tokenizer\.json"):
        load(tmp_path, train_sentencepiece(model_type="unigram", hard_vocab_limit=False))
