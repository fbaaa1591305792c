"""Models that give vectors: an encoder, or any family's decoder without its cache and its head."""

from collections.abc import Mapping
from dataclasses import replace

from snugllm.config.pooling import ENCODERS, Pooling
from snugllm.config.section import Section
from snugllm.errors import ModelError
from snugllm.graph import ops
from snugllm.graph.model import LOGITS, TOKENS, Model
from snugllm.graph.program import Program
from snugllm.graph.whole import pooling_model, without_cache
from snugllm.layers.linear import linear
from snugllm.layers.scope import Scope
from snugllm.models import bert
from snugllm.models.family import Family, Variant

# Embedders are often saved from the bare decoder.
_RENAME = (r"^(?=(embed_tokens|layers|norm)\.)", "model.")
_UNUSED = r"^(lm_head|score)\..*$"
_BOTH_WAYS = "use_bidirectional_attention"


def trace_pooling(
    root: Scope, variant: Variant, pooling: Pooling, decoders: Mapping[str, Family]
) -> Model:
    config = variant.config
    if pooling.family in ENCODERS:
        return bert.trace(root, config, pooling)
    family = decoders.get(f"{pooling.family.removesuffix('Text')}ForCausalLM")
    if family is None:
        known = [name.removesuffix("ForCausalLM") for name in decoders if "ForCausalLM" in name]
        raise ModelError(
            f"{pooling.family} is not supported for pooling. Choose a model of one of these "
            f"families: {', '.join([*ENCODERS, *known])}."
        )
    causal = config.flag("is_causal", True) and not config.flag(_BOTH_WAYS)
    changes = {_BOTH_WAYS: False}
    if config.flag(_BOTH_WAYS):
        # Gemma's window then counts both sides.
        config = Section(
            {**config.values, "sliding_window": config.count("sliding_window", 4096) // 2 + 1}
        )
    model = family(root, replace(variant, config=Section({**config.values, **changes})))
    head = answers = None
    if pooling.answers:
        answers = _head_rows(root.new_program(), model)
    elif pooling.task != "embed":
        at = root.new_program()
        hidden = at.ops.floats("hidden", LOGITS, model.hidden_size)
        bias = pooling.task == "token_classify"
        head = at.ops.finish(linear(at / "score", hidden, len(pooling.labels), bias=bias))
    model = replace(
        model,
        decoder=without_cache(model, causal),
        renames=(*model.renames, _RENAME),
        unused=(*model.unused, _UNUSED),
    )
    return pooling_model(model, head, answers)


def _head_rows(at: Scope, model: Model) -> Program:
    """Looking up two rows spares the logits of the whole vocabulary."""
    product, *rest = model.head.ops
    if not isinstance(product, ops.Linear) or any(isinstance(op, ops.SoftCap) for op in rest):
        raise ModelError("Scoring by tokens is not implemented for a model that caps its logits.")
    table, ids = replace(product.matrices[0], role="embedding"), at.ops.indices("token_ids", TOKENS)
    rows = at.ops.emit(
        ops.Embed(ids, table, product.scale, table.rows[0].start if table.rows else 0)
    )
    return at.ops.finish(at.ops.emit(ops.AllReduce(rows)) if at.shard.size > 1 else rows)
