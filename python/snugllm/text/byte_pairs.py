"""Builds a tokenizer from vocab.json and merges.txt, for checkpoints with no tokenizer.json."""

from __future__ import annotations

from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as splitters

from snugllm.config import ModelFiles
from snugllm.config.files import read_json
from snugllm.config.section import Section
from snugllm.config.text_files import read_text
from snugllm.errors import ModelError
from snugllm.text.listed_tokens import added_tokens, named_tokens, other_special_tokens

_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_END = "<|endoftext|>"
_GPT2_TOKENS = dict.fromkeys(("bos_token", "eos_token", "unk_token"), _END)
# The two files do not say how text is split, or which tokens are special. The class does.
_DEFAULT_TOKENS = {
    "GPT2": _GPT2_TOKENS,
    "Whisper": _GPT2_TOKENS,
    "Qwen2": dict.fromkeys(("eos_token", "unk_token", "pad_token"), _END),
    "Roberta": {
        **dict.fromkeys(("bos_token", "cls_token"), "<s>"),
        **dict.fromkeys(("eos_token", "sep_token"), "</s>"),
        **{f"{name}_token": f"<{name}>" for name in ("unk", "pad", "mask")},
    },
}
_CLASSES_BY_MODEL_TYPE = {
    **dict.fromkeys(("qwen2", "qwen2_5_vl", "qwen3", "qwen3_moe"), "Qwen2"),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), "Qwen2"),
    **dict.fromkeys(("gpt2", "granite", "granitemoe"), "GPT2"),
    "whisper": "Whisper",
    "roberta": "Roberta",
}


def load_byte_pairs(files: ModelFiles) -> tuple[Tokenizer, dict[str, str]]:
    """The tokenizer, and its special tokens by their names."""
    vocabulary_path, merges_path = files.fetch(["vocab.json", "merges.txt"])
    settings = Section(files.json("tokenizer_config.json") or {}, "tokenizer_config.json")
    kind = _class_of(files, settings)
    vocabulary, added = read_json(vocabulary_path), added_tokens(files, settings)
    vocabulary.update((token.content, id_) for id_, token in added.items())
    lines = read_text(merges_path).split("\n")
    merges: list[Any] = [tuple(it.split()) for it in lines if it.strip() and it[:8] != "#version"]
    del lines
    try:
        if not all(type(id_) is int for id_ in vocabulary.values()):
            raise ValueError("an id is no whole number")
        # Nearly every token is a byte or the result of a merge.
        if 2 * len(merges) < len(vocabulary) - len(added) - 256:
            raise ValueError(f"{len(merges):,} merges are too few for {len(vocabulary):,} tokens")
        tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    except Exception as error:  # The library raises nothing narrower.
        raise ModelError(
            f"{vocabulary_path} or merges.txt is damaged ({error}). Download or copy both again."
        ) from None

    adds_space = settings.flag("add_prefix_space")
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.pre_tokenizer = splitters.ByteLevel(adds_space, use_regex=kind != "Qwen2")
    if kind == "Qwen2":
        words = splitters.Split(Regex(_QWEN_WORDS), "isolated")
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.pre_tokenizer = splitters.Sequence([words, tokenizer.pre_tokenizer])

    named = named_tokens(files, _DEFAULT_TOKENS[kind])
    named = {name: text for name, text in named.items() if text in vocabulary}
    for text in (*named.values(), *other_special_tokens(files)):
        if text in vocabulary:
            takes_space = kind == "Roberta" and text == named.get("mask_token")
            token = AddedToken(text, lstrip=takes_space, special=True, normalized=False)
            added.setdefault(vocabulary[text], token)
    tokenizer.add_tokens([added[id_] for id_ in sorted(added)])
    if kind == "Roberta":
        last, first = ((text, vocabulary.get(text, 0)) for text in ("</s>", "<s>"))
        tokenizer.post_processor = processors.RobertaProcessing(last, first, False, adds_space)
    elif wanted := [e for e in ("bos", "eos") if settings.flag(f"add_{e}_token")]:
        texts = {end: named[f"{end}_token"] for end in wanted if f"{end}_token" in named}
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[each for each in ("bos", "$A", "eos") if each in {*texts, "$A"}],
            special_tokens=[
                {"id": end, "ids": [vocabulary[text]], "tokens": [text]}
                for end, text in texts.items()
            ],
        )
    return tokenizer, named


def _class_of(files: ModelFiles, settings: Section) -> str:
    config = files.json("config.json") or {}
    given = settings.get("tokenizer_class") or config.get("tokenizer_class")
    implied = _CLASSES_BY_MODEL_TYPE.get(str(config.get("model_type")))
    kind = str(given or implied).removesuffix("Fast").removesuffix("Tokenizer")
    if kind not in _DEFAULT_TOKENS:
        raise ModelError(
            f"{files.name} has vocab.json and merges.txt, which do not say how text is split, and "
            f"its tokenizer_class is {given or 'missing'}. Save the tokenizer as tokenizer.json "
            "beside them or, if it is one of these, set tokenizer_class in tokenizer_config.json: "
            f"{', '.join(f'{each}Tokenizer' for each in _DEFAULT_TOKENS)}."
        )
    return kind
