import random

import pytest
import tokenizers
from tokenizers import decoders, models

from snugllm import SamplingParams
from snugllm.text.detokenizer import Detokenizer
from snugllm.text.tokenizer import Tokenizer

PIECES = ["a", "ab", "<E", "N", "D>x", "▁the", "b", "▁", "<", "ba"]


@pytest.fixture(scope="module")
def pieces():
    """A sentencepiece-style tokenizer with byte fallback, as Llama 2 and Gemma have."""
    vocabulary = [*PIECES, *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = tokenizers.Tokenizer(
        models.BPE({token: i for i, token in enumerate(vocabulary)}, [], byte_fallback=True)
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    backend.add_special_tokens(["</s>"])
    return Tokenizer(backend, {"eos_token": "</s>"}, {})


def stream(tokenizer, token_ids, **params):
    detokenizer, chunks = Detokenizer(tokenizer, SamplingParams(**params)), []
    for token_id in token_ids:
        chunks.append(detokenizer.push(token_id))
        if detokenizer.stop_string:
            break
    return [*chunks, detokenizer.flush()], detokenizer.stop_string


def test_a_stop_string_split_over_tokens_is_never_streamed(pieces):
    ids = pieces.convert_tokens_to_ids(["ab", "<E", "N", "D>x"])
    assert stream(pieces, ids, stop="<END>") == (["ab", "", "", "", ""], "<END>")
    assert stream(pieces, ids[:2], stop="<END>") == (["ab", "", "<E"], None)
    chunks, _ = stream(pieces, ids, stop="<END>", include_stop_str_in_output=True)
    assert "".join(chunks) == "ab<END>"


def test_stop_strings_agree_with_a_search_of_the_whole_text(pieces):
    rng = random.Random(0)
    for _ in range(500):
        ids = rng.choices(range(len(PIECES)), k=12)
        text = "".join(PIECES[i] for i in ids).replace("▁", " ")
        stops = ["".join(rng.choices("ab <", k=rng.randint(1, 4))) for _ in range(2)]
        found = [(text.find(s) + len(s), text.find(s), s) for s in stops if s in text]
        _, start, stop = min(found, default=(0, len(text), None))
        chunks, matched = stream(pieces, ids, stop=stops)
        assert ("".join(chunks), matched) == (text[:start], stop)


def test_characters_split_over_tokens_arrive_whole(pieces, tiny, open_tokenizer):
    for tokenizer in (pieces, open_tokenizer(tiny("llama"))):
        ids = tokenizer.encode("a🙂b漢字é", add_special_tokens=False)
        chunks, _ = stream(tokenizer, ids)
        assert len(ids) > 12
        assert [each for each in chunks if each] == list("a🙂b漢字é")


def test_any_tokens_give_the_text_that_the_library_decodes(tiny, open_tokenizer):
    tokenizer, rng = open_tokenizer(tiny("llama")), random.Random(0)
    for skip in (True, False) * 100:
        ids = rng.choices(range(520), k=20)
        chunks, _ = stream(tokenizer, ids, skip_special_tokens=skip)
        assert "".join(chunks) == tokenizer.backend.decode(ids, skip_special_tokens=skip)


def test_the_first_token_keeps_its_space(pieces):
    assert stream(pieces, [pieces.token_to_id("▁the")])[0] == [" the", ""]


def test_spaces_between_special_tokens():
    backend = tokenizers.Tokenizer(models.WordLevel({"a": 0}, "a"))
    backend.add_special_tokens(["<x>"])
    tokenizer = Tokenizer(backend, {}, {})
    for spaces, text in ((True, " <x> <x>"), (False, " <x><x>")):
        options = {"skip_special_tokens": False, "spaces_between_special_tokens": spaces}
        assert "".join(stream(tokenizer, [1, 1], **options)[0]) == text


@pytest.mark.parametrize(
    ("stop", "text", "stops"),
    [
        ("</s>", "ab", True),
        ("b</s>a", "a", True),
        ("</s", "ab", True),
        ("</s>b", "aba", False),
        ("s", "aba", False),
    ],
)
def test_a_stop_string_may_name_a_special_token_that_is_skipped(pieces, stop, text, stops):
    ids = pieces.convert_tokens_to_ids(["ab", "</s>", "a"])
    chunks, matched = stream(pieces, ids, stop=stop)
    assert ("".join(chunks), matched) == (text, stop if stops else None)
    chunks, _ = stream(pieces, ids, stop=stop, include_stop_str_in_output=True)
    assert "".join(chunks) == text + stop * stops
