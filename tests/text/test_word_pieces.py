"""BERT checkpoints that have vocab.txt and no tokenizer.json."""

import random
import shutil

import pytest
import transformers

from snugllm import LLM
from snugllm.errors import ModelError
from tests.checkpoints.tokenizer import write_json

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "The", "##re", "##s", "cafe", "café"]
WORDS += [".", "记", "忆", "##忆"]
FRAGMENTS = ["the", "The", "re", "s", " ", "\n", "Café", "café", ".", "记忆", "[MASK]", "New", "?"]


@pytest.fixture
def folder(tiny, tmp_path):
    shutil.copytree(tiny("llama"), tmp_path / "m", ignore=shutil.ignore_patterns("tokenizer*"))
    (tmp_path / "m/vocab.txt").write_text("\n".join(WORDS) + "\n", encoding="utf-8")
    return tmp_path / "m"


@pytest.mark.parametrize(
    "settings",
    [{}, {"do_lower_case": False}, {"strip_accents": False, "tokenize_chinese_chars": False}],
)
def test_tokens_are_those_of_transformers(folder, settings):
    write_json(folder, "tokenizer_config.json", settings)
    write_json(folder, "added_tokens.json", {"New": len(WORDS)})
    oracle, choose = transformers.BertTokenizer.from_pretrained(folder), random.Random(0).choices
    (folder / "vocab.txt").write_text("\r\n".join(WORDS), encoding="utf-8-sig")
    with LLM(str(folder), device="cpu") as llm:
        for text in ("".join(choose(FRAGMENTS, k=length % 9)) for length in range(200)):
            assert llm.get_tokenizer().encode(text) == oracle.encode(text), text


def test_another_class_is_refused_by_name(folder):
    write_json(folder, "tokenizer_config.json", {"tokenizer_class": "BertJapaneseTokenizer"})
    with pytest.raises(ModelError, match="BertJapaneseTokenizer"):
        LLM(str(folder), device="cpu")
