"""A byte-level BPE tokenizer of 512 tokens, whose special tokens come first."""

import itertools
import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

VOCAB_SIZE = 512
CHATML_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def write_json(folder, name, value):
    (folder / name).write_text(json.dumps(value, indent=1), encoding="utf-8")


def write_tokenizer(folder, special_tokens, first_token=None, **settings):
    """`first_token` starts every encoding. `settings` go to tokenizer_config.json."""
    tokens = [*special_tokens, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    # Ċ is a newline and Ġ a space.
    merges = [("Ċ", "Ċ"), ("ĊĊ", "Ċ"), *itertools.product("Ġetaoinshrdlcumw", "etaoinshrdlcumwf")]
    merges = merges[: VOCAB_SIZE - len(tokens)]
    tokens += ["".join(pair) for pair in merges]
    tokenizer = Tokenizer(models.BPE({token: id_ for id_, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special_tokens))
    if first_token:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{first_token} $A", special_tokens=[(first_token, tokens.index(first_token))]
        )
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **settings}
    write_json(folder, "tokenizer_config.json", settings)
