import io
from pydoc_data.topics import topics

import pytest
import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from snugllm.config import EngineArgs, ModelFiles, load_model_config
from snugllm.text.tokenizer import load_tokenizer
from tests.gguf.files import vocabulary, write

TEXTS = [
    "Hello, world!  It's 12345 o'clock; DON'T\tstop.\n\n\n   indented\r\n",
    " café, naïve cafe\u0301 — 日本語のテキスト 🦙👩‍👩‍👧 Привет ١٢٣",
    "def f(x):\n    return x**2 + 0.001e-10  # <|im_end|> is text?\n",
    "   ",
    topics["lambda"],
]


def loaded(path):
    args = EngineArgs(model=str(path))
    return load_tokenizer(args, config := load_model_config(args)), config


def test_a_real_byte_level_vocabulary_gives_its_ids(llama, tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    folder = ModelFiles(name).fetch(["tokenizer.json", "tokenizer_config.json"])[0].parent
    keys = llama[0] | vocabulary(folder) | {"tokenizer.ggml.pre": "smollm"}
    (ours, _), (original, _) = (
        loaded(write(tmp_path / "m.gguf", "llama", keys, llama[1])),
        loaded(name),
    )
    for text in TEXTS:
        assert (ids := ours.encode(text)) == original.encode(text)
        assert ours.decode(ids, True) == original.decode(ids, True)
    assert (ours.special_ids, ours.chat_template) == (original.special_ids, original.chat_template)


@pytest.mark.parametrize("adds_space", [True, False])
def test_a_sentencepiece_vocabulary_gives_the_library_s_ids(adds_space, llama, tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(topics["specialnames"].splitlines()),
        model_writer=(saved := io.BytesIO()),
        model_type="bpe",
        vocab_size=900,
        byte_fallback=True,
        add_dummy_prefix=adds_space,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        user_defined_symbols=["▁▁▁", "▁▁▁▁"] * (not adds_space),
        minloglevel=2,
    )
    model = ModelProto.FromString(saved.getvalue())
    own = {
        "model": "llama",
        "tokens": [p.piece.replace("▁", " ") if p.type == 4 else p.piece for p in model.pieces],
        "scores": [each.score for each in model.pieces],
        "token_type": [each.type for each in model.pieces],
        "bos_token_id": 1,
        "eos_token_id": 2,
        "add_space_prefix": adds_space,
    }
    keys = {key: value for key, value in llama[0].items() if not key.startswith("tokenizer.")}
    keys |= {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    ours, _ = loaded(write(tmp_path / "model.gguf", "llama", keys, llama[1]))
    library = sentencepiece.SentencePieceProcessor(model_proto=saved.getvalue())
    for text in TEXTS:
        assert (ids := ours.encode(text)) == library.encode(text, add_bos=True)
        assert ours.decode(ids, True) == text


def test_stop_tokens_templates_and_sampling_come_from_the_file(llama, tmp_path):
    extras = {
        "tokenizer.chat_template.tool_use": "{{ tools | length }}",
        "general.sampling.temp": 0.6,
    }
    tokenizer, config = loaded(write(tmp_path / "model.gguf", "llama", llama[0] | extras, llama[1]))
    stops = tokenizer.convert_ids_to_tokens(config.eos_token_ids)
    assert (stops, config.generation["temperature"]) == (["<|im_end|>", "<|endoftext|>"], 0.6)
    assert tokenizer.template.source(with_tools=True) == "{{ tools | length }}"
