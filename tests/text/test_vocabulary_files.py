"""Checkpoints that have no tokenizer.json: vocab.json with merges.txt, or tekken.json."""

import base64
import json
import random
import shutil

import pytest
import transformers
from transformers.integrations.mistral import convert_tekken_tokenizer

from snugllm import LLM, SamplingParams
from snugllm.cli import main
from snugllm.errors import ModelError
from tests.checkpoints.tokenizer import CHATML, write_json

FRAGMENTS = [
    *("the", " the", "There", "'s", "'LL", " ", "  ", "\n", "\r\n", "\t", ".", "?!", "12345"),
    *("é", "e\u0301", "记忆", "🙂", "#", "<|im_end|>", "<|endoftext|>", "[INST]", "</s>", "<s>"),
]
TEKKEN_PATTERN = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s+(?!\S)|\s+"
SPECIAL = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"]
SPECIAL += ["[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>"]


def texts():
    choose = random.Random(0).choices
    return ["".join(choose(FRAGMENTS, k=length % 13)) for length in range(200)]


@pytest.fixture
def bare(tiny, tmp_path):
    """A checkpoint with no tokenizer at all."""
    shutil.copytree(tiny("llama"), tmp_path / "m", ignore=shutil.ignore_patterns("tokenizer*"))
    return tmp_path / "m"


@pytest.fixture
def pairs(tiny, bare):
    model = json.loads((tiny("llama") / "tokenizer.json").read_bytes())["model"]
    write_json(bare, "vocab.json", model["vocab"])
    lines = ["#version: 0.2", *map(" ".join, model["merges"]), ""]
    (bare / "merges.txt").write_text("\n".join(lines), encoding="utf-8")
    return bare


def write_tekken(folder, version="v7", listed=True):
    words = [b"th", b"he", b"the", b" t", b" the", b"er", b"re", b"ere", b"  ", b"\xe8\xae", b"?!"]
    tokens = [bytes([each]) for each in range(256)] + words + [b"unused"]
    content = {
        "config": {
            "pattern": TEKKEN_PATTERN,
            "default_vocab_size": 32 + len(tokens) - 1,
            "default_num_special_tokens": 32,
            "version": version,
        },
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(each).decode(), "token_str": None}
            for rank, each in enumerate(tokens)
        ],
    }
    if listed:
        content["special_tokens"] = [
            {"rank": rank, "token_str": each, "is_control": True}
            for rank, each in enumerate(SPECIAL)
        ]
    write_json(folder, "tekken.json", content)
    return folder


@pytest.mark.parametrize(
    "settings",
    [
        {"tokenizer_class": "GPT2Tokenizer"},
        {"tokenizer_class": "GPT2TokenizerFast", "add_prefix_space": True},
        {"tokenizer_class": "GPT2Tokenizer", "additional_special_tokens": ["<|im_end|>"]},
        {"tokenizer_class": "Qwen2Tokenizer", "eos_token": "<|im_end|>", "unk_token": None},
        {
            "tokenizer_class": "Qwen2Tokenizer",
            "added_tokens_decoder": {"512": {"content": "[INST]", "special": False}},
        },
    ],
)
def test_vocab_and_merges_give_the_ids_of_transformers(open_tokenizer, pairs, settings):
    write_json(pairs, "tokenizer_config.json", settings)
    kind = getattr(transformers, settings["tokenizer_class"].removesuffix("Fast"))
    ours, theirs = open_tokenizer(pairs), kind.from_pretrained(pairs)
    assert (ours.eos_token_id, ours.bos_token_id) == (theirs.eos_token_id, theirs.bos_token_id)
    for text in texts():
        ids = theirs.encode(text)
        assert ours.encode(text) == ids, text
        assert ours.decode(ids, True) == theirs.decode(ids, skip_special_tokens=True)


def test_merges_as_windows_saves_them_and_a_start_token(open_tokenizer, pairs):
    write_json(pairs, "tokenizer_config.json", {"tokenizer_class": "GPT2Tokenizer"})
    expected = open_tokenizer(pairs).encode("the rest")
    path = pairs / "merges.txt"
    path.write_text(path.read_text("utf-8"), encoding="utf-8-sig", newline="\r\n")
    settings = {"tokenizer_class": "GPT2Tokenizer", "add_bos_token": True}
    write_json(pairs, "tokenizer_config.json", settings)
    assert open_tokenizer(pairs).encode("the rest") == [0, *expected]


def test_pairs_that_cannot_be_read_rightly_are_refused(open_tokenizer, pairs):
    write_json(pairs, "tokenizer_config.json", {"tokenizer_class": "CLIPTokenizer"})
    with pytest.raises(ModelError, match="tokenizer_class is CLIPTokenizer"):
        open_tokenizer(pairs)
    write_json(pairs, "tokenizer_config.json", {"tokenizer_class": "GPT2Tokenizer"})
    (pairs / "merges.txt").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ModelError, match=r"merges\.txt is damaged"):
        open_tokenizer(pairs)
    (pairs / "merges.txt").write_text("")
    with pytest.raises(ModelError, match="0 merges are too few"):
        open_tokenizer(pairs)
    write_json(pairs, "vocab.json", {"a": "1"})
    with pytest.raises(ModelError, match="an id is no whole number"):
        open_tokenizer(pairs)
    (pairs / "merges.txt").unlink()
    with pytest.raises(ModelError, match=r"has no merges\.txt"):
        open_tokenizer(pairs)


def test_tekken_gives_the_ids_of_transformers(open_tokenizer, bare):
    theirs = convert_tekken_tokenizer(str(write_tekken(bare) / "tekken.json"))
    for listed in (True, False):
        ours = open_tokenizer(write_tekken(bare, listed=listed))
        assert (ours.bos_token_id, ours.eos_token_id, len(ours)) == (1, 2, len(theirs))
        for text in texts():
            ids = theirs.encode(text, add_special_tokens=False)
            assert ours.encode(text, add_special_tokens=False) == ids, text
            assert ours.decode(ids) == text
        assert ours.encode("the")[0] == 1


@pytest.mark.parametrize("damage", ["[]", "{}", '{"config": {}, "vocab": [{"token_bytes": 1}]}'])
def test_a_damaged_tekken_is_named(open_tokenizer, bare, damage):
    (bare / "tekken.json").write_text(damage)
    with pytest.raises(ModelError, match=r"tekken\.json is (damaged|not valid)"):
        open_tokenizer(bare)


TOOLS = '[AVAILABLE_TOOLS][{"type": "function", "function": {"name": "f"}}][/AVAILABLE_TOOLS]'
SYSTEM = "[SYSTEM_PROMPT]S[/SYSTEM_PROMPT]"
LISTED_CALL = '[TOOL_CALLS][{"name": "f", "arguments": {"a": 1}, "id": "123456789"}]</s>'
RESULT = "[TOOL_RESULTS]123456789[TOOL_CONTENT]R[/TOOL_RESULTS]"
# As Mistral's mistral-common writes them.
PROMPTS = {
    "v3": f"<s>[INST]A[/INST]B</s>{TOOLS}[INST]S\n\nC[/INST]{LISTED_CALL}"
    '[TOOL_RESULTS]{"content": "R", "call_id": "123456789"}[/TOOL_RESULTS]',
    "v7": f"<s>{SYSTEM}[INST]A[/INST]B</s>{TOOLS}[INST]C[/INST]{LISTED_CALL}{RESULT}",
    "v11": f"<s>{SYSTEM}[INST]A[/INST]B</s>{TOOLS}[INST]C[/INST]"
    '[TOOL_CALLS]f[CALL_ID]123456789[ARGS]{"a": 1}</s>' + RESULT,
    "v13": f"<s>{SYSTEM}{TOOLS}[INST]A[/INST]B</s>[INST]C[/INST]"
    '[TOOL_CALLS]f[ARGS]{"a": 1}</s>[TOOL_RESULTS]R[/TOOL_RESULTS]',
}


@pytest.mark.parametrize("version", PROMPTS)
def test_tekken_brings_the_chat_format_of_its_version(open_tokenizer, bare, version):
    call = {"id": "123456789", "function": {"name": "f", "arguments": '{"a": 1}'}}
    said = zip(("system", "user", "assistant", "user"), "SABC", strict=True)
    messages = [{"role": role, "content": text} for role, text in said]
    messages.append({"role": "assistant", "tool_calls": [call]})
    messages.append({"role": "tool", "tool_call_id": "123456789", "content": "R"})
    tools = [{"type": "function", "function": {"name": "f"}}]
    tokenizer = open_tokenizer(write_tekken(bare, version))
    assert tokenizer.apply_chat_template(messages, tools, tokenize=False) == PROMPTS[version]
    (bare / "chat_template.jinja").write_text(CHATML)
    assert open_tokenizer(bare).chat_template == CHATML


@pytest.mark.parametrize("kind", ["pairs", "tekken"])
def test_such_a_checkpoint_chats_and_is_saved_whole(request, bare, tmp_path, kind):
    if kind == "tekken":
        write_tekken(bare)
    else:
        request.getfixturevalue("pairs")
        write_json(bare, "tokenizer_config.json", {"tokenizer_class": "Qwen2Tokenizer"})
        (bare / "chat_template.jinja").write_text(CHATML)
    (bare / "additional_chat_templates").mkdir()
    (bare / "additional_chat_templates/tool_use.jinja").write_text("{{ tools | length }} tool")
    params = SamplingParams(temperature=0, structured_outputs={"choice": ["the", "there"]})
    messages, tools = [{"role": "user", "content": "Hi"}], [{"function": {"name": "f"}}]

    def answers(llm):
        outputs = (llm.chat(messages, params, tools=each)[0] for each in (None, tools))
        return [(each.prompt_token_ids, each.outputs[0].text) for each in outputs]

    with LLM(bare) as llm:
        expected = answers(llm)
        assert llm.get_tokenizer().decode(expected[1][0]) == "1 tool"
        assert expected[0][1] in ("the", "there")
    assert main(["shard", str(bare), "--output", str(tmp_path / "saved")]) == 0
    with LLM(tmp_path / "saved") as llm:
        assert answers(llm) == expected
