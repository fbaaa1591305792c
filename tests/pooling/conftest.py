"""Tiny random pooling models, written by transformers and sentence-transformers."""

import json

import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import Tokenizer, processors

from tests.checkpoints.tokenizer import VOCAB_SIZE, write_tokenizer

SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 402,
    "pad_token_id": 1,
    "initializer_range": 0.15,
}
DECODER = {"num_key_value_heads": 2, "head_dim": 24}
FRAMES = {
    "Bert": processors.BertProcessing(("</s>", 2), ("<s>", 0)),
    "XLMRoberta": processors.RobertaProcessing(("</s>", 2), ("<s>", 0)),
    "decoder": processors.TemplateProcessing("$A </s>", "$A $B </s>", [("</s>", 2)]),
}


def write_model(folder, architecture, **settings):
    kind = getattr(transformers, architecture)
    family = next((name for name in FRAMES if architecture.startswith(name)), "decoder")
    extra = {"decoder": DECODER, "XLMRoberta": {"type_vocab_size": 1}}.get(family, {})
    torch.manual_seed(0)
    model = kind(kind.config_class(**SIZES | extra | settings))
    for vector in (each for each in model.parameters() if each.ndim == 1):
        vector.data += 0.1 * torch.randn_like(vector)
    model.save_pretrained(folder)
    names = ["input_ids", "attention_mask", *["token_type_ids"] * (family == "Bert")]
    tokens = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>"}
    write_tokenizer(
        folder, tokens.values(), model_max_length=400, model_input_names=names, **tokens
    )
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = FRAMES[family]
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="session")
def plain(tmp_path_factory):
    """`plain(architecture, **config)` is a folder as transformers saves it."""
    folders = {}

    def folder_of(architecture, **settings):
        key = json.dumps([architecture, settings])
        if key not in folders:
            folders[key] = write_model(tmp_path_factory.mktemp("plain"), architecture, **settings)
        return folders[key]

    return folder_of


@pytest.fixture
def embedder(tmp_path):
    """Adds sentence-transformers' stages to a model. Gives the folder, and that model."""

    def save(folder, mode, *stages, include_prompt=True, text=None, **settings):
        pooling = modules.Pooling(SIZES["hidden_size"], mode, include_prompt)
        model = SentenceTransformer(
            modules=[modules.Transformer(str(folder), **text or {}), pooling, *stages],
            device="cpu",
            **settings,
        )
        model.save(str(tmp_path / "embedder"), create_model_card=False)
        return tmp_path / "embedder", model

    return save
