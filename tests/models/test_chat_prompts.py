"""Chats get the ids that transformers gives them."""

import pytest
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors

from snugllm.config import EngineArgs, load_model_config
from snugllm.text.tokenizer import load_tokenizer
from tests.checkpoints import write_checkpoint
from tests.checkpoints.tokenizer import write_json

TURNS = (
    "{% for m in messages %}{% if m.role == 'user' %}{{ bos_token }}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content FILTER }} {{ eos_token }}{% endif %}{% endfor %}"
)
CHAT = [{"role": role, "content": "a b "} for role in ("user", "assistant") * 2]


def write_llama_2(folder, normalized, **settings):
    """As its tokenizer.json was published: the normalizer marks the spaces."""
    special = ["<unk>", "<s>", "</s>"]
    tokens = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁ab[", "▁a", "▁b", "▁["]
    merges = [("▁", each) for each in "ab["]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True, unk_token="<unk>"))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.add_special_tokens([AddedToken(each, normalized=normalized) for each in special])
    write_checkpoint(folder, "llama")
    backend.save(str(folder / "tokenizer.json"))
    names = dict(zip(("unk_token", "bos_token", "eos_token"), special, strict=True))
    write_json(
        folder, "tokenizer_config.json", {"tokenizer_class": "LlamaTokenizer", **names, **settings}
    )
    args = EngineArgs(model=folder)
    ours = load_tokenizer(args, load_model_config(args))
    return ours, transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("settings", [{}, {"legacy": True}, {"add_prefix_space": False}])
def test_llama_2(tmp_path, normalized, settings):
    template = TURNS.replace("FILTER", "")
    ours, theirs = write_llama_2(tmp_path, normalized, chat_template=template, **settings)
    assert ours.apply_chat_template(CHAT) == theirs.apply_chat_template(CHAT, return_dict=False)
    assert ours.apply_chat_template(CHAT).count(1) == 2
    for text in ("a b", " a", "a</s>b <s> a"):
        assert ours.encode(text) == theirs.encode(text)


@pytest.mark.parametrize("text_filter", ["", "| trim"])
@pytest.mark.parametrize("last", ["a", "a ", "a\n", " a b  "])
def test_continuing_a_message(tmp_path, text_filter, last):
    ours, theirs = write_llama_2(
        tmp_path, False, chat_template=TURNS.replace("FILTER", text_filter)
    )
    chat = [*CHAT[:-1], {"role": "assistant", "content": last}]
    options = {"tokenize": False, "continue_final_message": True}
    assert ours.apply_chat_template(chat, **options) == theirs.apply_chat_template(chat, **options)
