"""BERT, and RoBERTa and its multilingual kin: encoders that give a row for each token."""

from dataclasses import replace

from snugllm.config.pooling import Pooling
from snugllm.config.section import Section
from snugllm.graph import ops
from snugllm.graph.model import LOGITS, OUTPUTS, TOKENS, Model
from snugllm.graph.program import Program
from snugllm.graph.values import Rows, Value
from snugllm.graph.whole import SEGMENTS, pooling_model
from snugllm.layers.attention import Attention, read_heads
from snugllm.layers.linear import linear
from snugllm.layers.mlp import ACTIVATIONS, MLP
from snugllm.layers.norm import Norm
from snugllm.layers.scope import Scope
from snugllm.models.llama import count_layers

# A bare encoder is saved without the prefix, and the oldest checkpoints name norms otherwise.
_RENAMES = (
    (r"^(bert|roberta)\.", ""),
    (r"LayerNorm\.gamma$", "LayerNorm.weight"),
    (r"LayerNorm\.beta$", "LayerNorm.bias"),
)
_UNUSED = (r"^embeddings\.(position|token_type)_ids$", r"^(cls|lm_head|pooler|classifier)\..*$")


def trace(root: Scope, config: Section, pooling: Pooling) -> Model:
    """Reads `token_ids`, `token_types`, `positions`, `segments` and `output_rows`."""
    if pooling.answers:
        raise config.invalid("classifier_from_token", "left out for an encoder")
    config.require_off("is_decoder", "add_cross_attention")
    config.choice("position_embedding_type", {"absolute": None}, "absolute")
    width, norm = config.count("hidden_size"), Norm("layer", config.number("layer_norm_eps", 1e-12))
    attention = Attention(
        read_heads(config, width),
        name="attention",
        inputs=("self.query", "self.key", "self.value"),
        input_biases=(True,) * 3,
        output="output.dense",
        output_bias=True,
    )
    activation = config.choice("hidden_act", ACTIVATIONS, "gelu")
    mlp = MLP(
        config.count("intermediate_size"),
        activation,
        True,
        None,
        "intermediate.dense",
        "output.dense",
    )
    emit, segments = root.ops.emit, root.ops.indices(SEGMENTS, Rows(SEGMENTS))
    x = _embed(root / "embeddings", config, norm)
    num_layers = count_layers(config)
    for index in range(num_layers):
        at = replace(root, role="linear") / "encoder.layer" / index
        qkv = attention.qkv(at, x, None)
        mixed = emit(ops.Attention(*qkv, segments, attention.heads.size, attention.scale))
        if index == num_layers - 1:
            rows = root.ops.indices("output_rows", OUTPUTS)
            x, mixed = (emit(ops.TakeRows(each, rows)) for each in (x, mixed))
        _, x = norm.of_sum(at / "attention.output.LayerNorm", x, attention.join(at, mixed, width))
        _, x = norm.of_sum(at / "output.LayerNorm", x, mlp(at, x))
    head = _head(root.new_program(), pooling, width)
    left = [rf"^{name.replace('.', '[.]')}$" for name in root.left_to_rank_zero]
    body, sizes = root.ops.finish(x), (config.count("vocab_size"), width)
    return pooling_model(
        Model(body, body, (), *sizes, renames=_RENAMES, unused=(*_UNUSED, *left)), head
    )


def _embed(at: Scope, config: Section, norm: Norm) -> Value:
    def look_up(at: Scope, name: str, table: str, count: int) -> Value:
        shape = (count, config.count("hidden_size"))
        matrix = at.matrix(f"{table}_embeddings.weight", shape)
        return at.ops.emit(ops.Embed(at.ops.indices(name, TOKENS), matrix))

    words = look_up(replace(at, role="embedding"), "token_ids", "word", config.count("vocab_size"))
    types = look_up(at, "token_types", "token_type", config.count("type_vocab_size", 2))
    positions = look_up(at, "positions", "position", config.count("max_position_embeddings", 512))
    return norm.of_sum(at / "LayerNorm", at.ops.emit(ops.Add(words, types)), positions)[1]


def _head(at: Scope, pooling: Pooling, width: int) -> Program | None:
    if pooling.task == "embed":
        return None
    x, last = at.ops.floats("hidden", LOGITS, width), "classifier"
    if pooling.task == "classify":
        names = ("classifier.dense", "classifier.out_proj")
        first, last = ("pooler.dense", last) if pooling.family == "Bert" else names
        x = linear(at / first, x, width, bias=True, activation="tanh")
    return at.ops.finish(linear(at / last, x, len(pooling.labels), bias=True))
