"""Builds a tokenizer and a chat template from Mistral's tekken.json."""

from __future__ import annotations

import base64
from collections.abc import Collection
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors
from tokenizers import pre_tokenizers as splitters

from snugllm.config import ModelFiles
from snugllm.config.files import read_json_value
from snugllm.config.section import Section
from snugllm.errors import ModelError
from snugllm.text.listed_tokens import named_tokens
from snugllm.text.pieces import merges_of

_NAMED = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
# Files up to version 7 do not list their special tokens.
_EARLY_SPECIAL_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
)
_CHARACTERS_BY_BYTE = {
    byte: 0x100 + index for index, byte in enumerate([*range(0x21), *range(0x7F, 0xA1), 0xAD])
}
_VERSIONS = {f"v{each}": each for each in (3, 7, 11, 13, 15)}


def load_tekken(files: ModelFiles) -> tuple[Tokenizer, dict[str, str], dict[str, str]]:
    """The tokenizer, its special tokens by their names, and the chat template of its version."""
    (path,) = files.fetch(["tekken.json"])
    try:
        content: Any = read_json_value(path, _token_or_object)
        config = Section(content, "tekken.json").child("config")
        listed = {each["rank"]: each["token_str"] for each in content.get("special_tokens") or ()}
        listed = listed or dict(enumerate(_EARLY_SPECIAL_TOKENS))
        num_special = config.count("default_num_special_tokens", len(listed))
        size = config.count("default_vocab_size", num_special + len(content["vocab"]))
        if num_special > 1 << 16 or not 256 <= size - num_special <= len(content["vocab"]):
            raise ValueError("its tokens do not match the sizes that it states")
        special = [listed.get(id_, f"<SPECIAL_{id_}>") for id_ in range(num_special)]
        ranked = content.pop("vocab")[: size - num_special]
        # A token's rank is its id, and tells how early its two halves are joined.
        vocabulary = {text: id_ for id_, text in enumerate(ranked, num_special)}
        merges = merges_of(ranked)
        vocabulary.update((text, id_) for id_, text in enumerate(special))
        tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=True))
        words = splitters.Split(Regex(config.values["pattern"]), "isolated")
        start = ("<s>", vocabulary["<s>"])
    except ModelError:
        raise
    except Exception as error:  # The library raises nothing narrower.
        raise ModelError(f"{path} is damaged ({error!r}). Download or copy it again.") from None
    as_bytes = splitters.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = splitters.Sequence([words, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[start])
    tokenizer.add_tokens([AddedToken(text, special=True, normalized=False) for text in special])
    version = _VERSIONS.get(str(config.get("version")))
    templates = {"default": _template(version, special)} if version else {}
    return tokenizer, named_tokens(files, _NAMED), templates


def _token_or_object(fields: dict[str, Any]) -> object:
    """Keeps only a token's text, since 150,000 whole entries would take 50 MB."""
    if "token_bytes" not in fields:
        return fields
    return base64.b64decode(fields["token_bytes"]).decode("latin-1").translate(_CHARACTERS_BY_BYTE)


def _template(version: int, special: Collection[str]) -> str:
    """What Mistral's own library writes for text. A role that it skips is reworded elsewhere."""
    arguments = "{{ call.function.arguments | tojson }}"
    if version < 11:
        call = (
            '{{ "[TOOL_CALLS][" if loop.first else ", " }}'
            '{"name": {{ call.function.name | tojson }}, "arguments": ' + arguments + ", "
            '"id": {{ call.id | tojson }}}{{ "]" if loop.last else "" }}'
        )
    else:
        call_id = "[CALL_ID]{{ call.id }}" if version == 11 else ""
        call = "[TOOL_CALLS]{{ call.function.name }}" + call_id + "[ARGS]" + arguments
    result = "{{ message.content }}"
    system, preface = "[SYSTEM_PROMPT]{{ message.content }}[/SYSTEM_PROMPT]", ""
    if version == 3:
        result = (
            '{"content": {{ message.content if message.content.startswith(("{", "[")) '
            'else message.content | tojson }}, "call_id": {{ message.tool_call_id | tojson }}}'
        )
        system = ""
        preface = (
            "{% for each in messages if each.role == 'system' and at == asked[-1] %}"
            '{{ each.content + "\\n\\n" }}{% endfor %}'
        )
    elif version < 13:
        result = "{{ message.tool_call_id }}[TOOL_CONTENT]" + result
    thoughts = "{% if message.reasoning %}[THINK]{{ message.reasoning }}[/THINK]{% endif %}"
    return "".join(
        (
            "{% set found = namespace(places=[]) %}{% for message in messages %}",
            "{% if message.role == 'user' %}",
            "{% set found.places = [(found.places or [loop.index])[0], loop.index] %}",
            "{% endif %}{% endfor %}{% set asked = found.places %}",
            "<s>{% for message in messages %}{% set at = loop.index %}",
            "{% if message.role == 'system' %}" + system,
            "{% elif message.role == 'user' %}",
            "{% if tools and at == asked[" + ("-1" if version < 13 else "0") + "] %}",
            "[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}",
            "[INST]" + preface + "{{ message.content }}[/INST]",
            "{% elif message.role == 'assistant' %}" + thoughts * ("[THINK]" in special),
            "{{ message.content.rstrip(' ') }}",
            "{% for call in message.tool_calls or [] %}" + call + "{% endfor %}</s>",
            "{% elif message.role == 'tool' %}[TOOL_RESULTS]" + result + "[/TOOL_RESULTS]",
            "{% endif %}{% endfor %}",
        )
    )
