"""Builds a tokenizer from the vocabulary in a GGUF file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as splitters

from snugllm.config.gguf.model import MERGES, TOKEN_TYPES, TOKENS, GgufFile
from snugllm.config.section import Section
from snugllm.errors import ModelError
from snugllm.text import pieces
from snugllm.text.pieces import Kind

_CURE = "Take the original model's tokenizer, as in tokenizer='owner/model'."
_SPECIAL_KEYS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _by_words(digits: str, letters: str = r"\p{L}") -> str:
    marks = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|\p{{N}}{digits}|{marks}|{_BLANKS}"


def _by_case(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"


class _Rule(NamedTuple):
    """What `tokenizer.ggml.pre` stands for."""

    pattern: str | None
    """None for GPT-2's."""
    splits_digits: bool = False
    keeps_words: bool = False
    """A word that is in the vocabulary is not merged from its bytes."""
    adds_bos: bool = False
    composes: bool = False


_RULES = {
    name: rule
    for names, rule in {
        "gpt-2 granite-docling": _Rule(None),
        "olmo mpt": _Rule(None, composes=True),
        "smollm starcoder refact": _Rule(None, splits_digits=True),
        "llama-bpe llama3 llama-v3 falcon3 pixtral lfm2": _Rule(
            _by_words("{1,3}"), keeps_words=True, adds_bos=True
        ),
        "smaug-bpe": _Rule(_by_words("{1,3}"), keeps_words=True),
        "dbrx": _Rule(_by_words("{1,3}")),
        "qwen2 deepseek-r1-qwen megrez": _Rule(_by_words(""), composes=True),
        "qwen35": _Rule(_by_words("", r"\p{L}\p{M}"), composes=True),
        "tekken": _Rule(_by_case(""), keeps_words=True, adds_bos=True),
        "gpt-4o llama4": _Rule(_by_case("{1,3}", f"{_CONTRACTION}?"), keeps_words=True),
    }.items()
    for name in names.split()
}


def load_vocabulary(file: GgufFile) -> tuple[Tokenizer, dict[str, str], dict[str, str]]:
    """The tokenizer, its special tokens by their names, and the chat templates by theirs."""
    values = file.header().values
    prefix = "tokenizer.ggml."
    own = {k.removeprefix(prefix): v for k, v in values.items() if k.startswith(prefix)}
    plain = {key: value for key, value in own.items() if not isinstance(value, list | np.ndarray)}
    keys, tokens = Section(plain, file.title, prefix), values.get(TOKENS)
    if not isinstance(tokens, list) or not tokens:
        raise ModelError(f"{file.title} has no vocabulary. {_CURE}")
    kinds = _by_token(values, TOKEN_TYPES, tokens, Kind.NORMAL, file.title)
    ids = {name: keys.get(f"{key}_token_id") for name, key in _SPECIAL_KEYS.items()}
    ids = {
        name: each for name, each in ids.items() if type(each) is int and 0 <= each < len(tokens)
    }
    while len(kinds) > 1 and kinds[-1] == Kind.UNUSED:
        kinds.pop()  # They pad the vocabulary to the embedding's size.
    try:
        tokenizer, adds_bos = _build(keys, values, tokens[: len(kinds)], kinds)
    except ModelError:
        raise
    except Exception as error:  # The library raises nothing narrower.
        raise ModelError(f"The vocabulary in {file.title} is damaged ({error}). {_CURE}") from None
    wanted = {"bos": keys.flag("add_bos_token", adds_bos), "eos": keys.flag("add_eos_token")}
    ends = {name: each for name, each in ids.items() if wanted.get(name)}
    if ends:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[each for each in ("bos", "$A", "eos") if each in {*ends, "$A"}],
            special_tokens=[{"id": n, "ids": [i], "tokens": [tokens[i]]} for n, i in ends.items()],
        )
    named = {f"{name}_token": tokens[each] for name, each in ids.items()}
    return tokenizer, named, _templates(values)


def _by_token(
    values: Mapping[str, Any], key: str, tokens: Sequence[str], default: int, title: str
) -> list[Any]:
    found = values.get(key, np.full(len(tokens), default))
    if not isinstance(found, np.ndarray) or len(found) != len(tokens):
        raise ModelError(f"{key} in {title} does not match its tokens. {_CURE}")
    return list(found.tolist())


def _build(
    keys: Section, values: Mapping[str, Any], tokens: list[str], kinds: list[int]
) -> tuple[Tokenizer, bool]:
    """The tokenizer, and whether it adds BOS unless the file says."""
    model = keys.get("model")
    if model == "llama":
        scores = _by_token(values, "tokenizer.ggml.scores", values[TOKENS], 0, keys.source)
        # Blanks that are matched whole were stored as they are typed.
        for index in (i for i, kind in enumerate(kinds) if kind == Kind.USER_DEFINED):
            if not tokens[index].strip(" "):
                tokens[index] = tokens[index].replace(" ", pieces.SPACE)
        added = {i: t for i, t in _added(tokens, kinds).items() if t.content.strip(pieces.SPACE)}
        tokenizer = pieces.tokenizer_of(tokens, scores, kinds, added, Kind.BYTE in kinds)
        pieces.mark_spaces(tokenizer, [], keys.flag("add_space_prefix", True))
        return tokenizer, True
    if model not in ("gpt2", "gemma4"):
        raise ModelError(f"{keys.source} has a tokenizer of the kind {model!r:.40}. {_CURE}")
    vocabulary = dict(zip(tokens, range(len(tokens)), strict=True))
    merges = [tuple(merge.split(" ")) for merge in values.get(MERGES, ())]
    if model == "gemma4":
        tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
        pieces.mark_spaces(tokenizer, [], keys.flag("add_space_prefix"))
        tokenizer.add_tokens(list(_added(tokens, kinds).values()))
        return tokenizer, True
    if (rule := _RULES.get(keys.get("pre"))) is None:
        problem = f"by the unknown rule {keys.get('pre')!r:.40}" if keys.has("pre") else "unsaid"
        raise ModelError(f"{keys.source} leaves text to be split {problem}. {_CURE}")
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=rule.keeps_words))
    steps: list[splitters.PreTokenizer] = []
    steps += [splitters.Digits(individual_digits=True)] if rule.splits_digits else []
    steps += [splitters.Split(Regex(rule.pattern), "isolated")] if rule.pattern else []
    steps.append(splitters.ByteLevel(add_prefix_space=False, use_regex=not rule.pattern))
    tokenizer.pre_tokenizer, tokenizer.decoder = splitters.Sequence(steps), decoders.ByteLevel()
    if rule.composes:
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_tokens(list(_added(tokens, kinds).values()))
    return tokenizer, rule.adds_bos


def _added(tokens: Sequence[str], kinds: Sequence[int]) -> dict[int, AddedToken]:
    whole = {Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED}
    return {
        index: AddedToken(tokens[index], special=kind != Kind.USER_DEFINED, normalized=False)
        for index, kind in enumerate(kinds)
        if kind in whole
    }


def _templates(values: Mapping[str, Any]) -> dict[str, str]:
    prefix = "tokenizer.chat_template"
    return {
        key.removeprefix(prefix).lstrip(".") or "default": value
        for key, value in values.items()
        if key.startswith(prefix) and isinstance(value, str)
    }
