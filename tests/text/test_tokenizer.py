import json
import random
import shutil
import string

import pytest

from snugllm.errors import ModelError
from snugllm.heap import resident_bytes, trim_heap
from tests.checkpoints.tokenizer import write_tokenizer


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny("llama"), tmp_path / "model")


def test_the_transformers_methods_that_scripts_use(folder, open_tokenizer):
    tokenizer = open_tokenizer(folder)
    ids = tokenizer.encode("the rain<|im_end|>")
    assert ids[-1] == tokenizer.eos_token_id == tokenizer.convert_tokens_to_ids("<|im_end|>")
    assert tokenizer(["the rain<|im_end|>"]).input_ids == [ids]
    assert tokenizer.batch_decode([ids], skip_special_tokens=True) == ["the rain"]
    assert len(tokenizer) == len(tokenizer.get_vocab()) == 512
    chat = [{"role": "user", "content": "Hi"}]
    text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    assert text == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert tokenizer.apply_chat_template(chat, add_generation_prompt=True) == tokenizer.encode(text)


def test_words_that_were_encoded_take_no_memory(folder, open_tokenizer):
    tokenizer, letters = open_tokenizer(folder), random.Random(0)
    trim_heap()
    before = resident_bytes()
    for _ in range(5000):
        tokenizer.encode("".join(letters.choices(string.ascii_letters, k=200)))
    trim_heap()
    assert resident_bytes() - before < 4 << 20


def test_long_texts_are_measured_before_they_are_encoded(folder, open_tokenizer):
    tokenizer, text = open_tokenizer(folder), "the rain in spain 🙂 " * 4000
    ids = tokenizer.encode(text)
    assert tokenizer.encode_within(text, len(ids), True) == ids
    assert tokenizer.encode_within(text, 1000, True) is None
    assert tokenizer.encode_end(text, 50, True) == ids[-50:]


def test_saved_truncation_and_padding_are_ignored(folder, open_tokenizer):
    backend = open_tokenizer(folder).backend
    expected = backend.encode("one two three four").ids
    backend.enable_truncation(2)
    backend.enable_padding(length=64)
    (folder / "tokenizer.json").write_text(backend.to_str(), encoding="utf-8-sig")
    assert open_tokenizer(folder).encode("one two three four") == expected


def test_tokens_listed_only_in_the_config_are_added(folder, open_tokenizer):
    listed = {"512": {"content": "<late>", "special": True}}
    settings = {"added_tokens_decoder": listed, "eos_token": {"content": "<late>"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = open_tokenizer(folder)
    assert tokenizer.encode("<late>") == [512] == [tokenizer.eos_token_id]


def test_half_a_surrogate_pair_is_replaced(folder, open_tokenizer):
    tokenizer = open_tokenizer(folder)
    assert tokenizer.decode(tokenizer.encode("a\ud83d b\ud83d\ude42", False)) == "a\ufffd b🙂"


def test_a_text_that_begins_with_the_start_token_gets_no_second(folder, open_tokenizer):
    write_tokenizer(folder, ["<unk>", "<s>", "</s>"], first_token="<s>")
    tokenizer = open_tokenizer(folder)
    assert tokenizer.encode("<s>Hi") == tokenizer.encode("Hi") == tokenizer.encode("<s>Hi", False)
    assert tokenizer.encode("<s><s>Hi", False)[:2] == [1, 1]


def test_a_missing_or_damaged_tokenizer(folder, tiny, open_tokenizer):
    (folder / "tokenizer.json").write_text('{"version": ')
    with pytest.raises(ModelError, match=r"tokenizer\.json is damaged"):
        open_tokenizer(folder)
    (folder / "tokenizer.json").unlink()
    with pytest.raises(ModelError, match="skip_tokenizer_init"):
        open_tokenizer(folder)
    assert open_tokenizer(folder, tokenizer=tiny("llama")).eos_token_id == 2
