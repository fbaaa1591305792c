"""A long text is encoded a window at a time, and gets the ids of the whole."""

import random

import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, processors, trainers

from snugllm.text.tokenizer import Tokenizer
from snugllm.text.windows import WINDOW_CHARS

LENGTH = 3 * WINDOW_CHARS
_rng = random.Random(0)
TEXTS = {
    "words": "".join(_rng.choices(["the", "cat", " ", " ", "\n", "é", "12", "</s>"], k=LENGTH)),
    "one word": "".join(_rng.choices("猫犬鳥魚", k=LENGTH)),
    "special tokens": "</s>" * LENGTH,
    "blanks": " " * (LENGTH + 1) + "cat",
}


def trained(kind):
    backend = tokenizers.Tokenizer(models.BPE())
    if kind == "bytes":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    else:
        backend.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
    trainer = trainers.BpeTrainer(
        vocab_size=200, special_tokens=["<s>", "</s>"], show_progress=False
    )
    samples = [text[i : i + 32] for text in TEXTS.values() for i in range(0, 3200, 32)]
    backend.train_from_iterator(samples, trainer)
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    return backend


class Watched:
    def __init__(self, backend):
        self.backend, self.longest = backend, 0

    def encode_batch_fast(self, texts, **options):
        self.longest = max(self.longest, *map(len, texts))
        return self.backend.encode_batch_fast(texts, **options)

    def __getattr__(self, name):
        return getattr(self.backend, name)


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
@pytest.mark.parametrize("name", TEXTS)
def test_the_library_sees_only_windows(kind, name):
    backend, text = Watched(trained(kind)), TEXTS[name]
    tokenizer, whole = Tokenizer(backend, {}, {}), backend.encode(text)
    ids = tokenizer.encode(text)
    assert backend.longest <= WINDOW_CHARS
    assert ids == whole.ids
    assert tokenizer.encode(text, add_special_tokens=False) == whole.ids[1:-1]
