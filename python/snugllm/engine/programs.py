"""Describes a packed text model to a reader that has no model code: the `snugllm` crate.

Unlike the weights' format, this one may change with any release. `snugllm pack` writes it anew.
"""

import json
import re
import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from snugllm.backends.cpu.lowering import Lowered
from snugllm.backends.interface import BackendSettings
from snugllm.config import ModelConfig
from snugllm.config.sharded import PROGRAMS, PROGRAMS_TOKENIZER
from snugllm.graph.footprint import KVType, kv_bytes_per_token
from snugllm.graph.model import Model
from snugllm.graph.program import Program
from snugllm.memory.paging import LONGEST_STEP_TOKENS, least_slots, may_be_paged
from snugllm.memory.pricing.footprints import NativeFootprint
from snugllm.memory.pricing.runtime import EXPERT_MATRIX_BYTES
from snugllm.memory.pricing.tokenizer import TokenizerReserve
from snugllm.text.tokenizer import Tokenizer
from snugllm.weights.packed.manifest import Rank, order_name

VERSION = 1
_STEP_TOKENS = (32, 64, 128, 256, 512)
_STACK_BYTES = 128 << 10
# It marks the assistant's text for training, and the crate's Jinja has no such tag.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})")


def describe_text(folder: Path, config: ModelConfig, tokenizer: Tokenizer | None) -> dict[str, Any]:
    """Also writes the tokenizer as the engine ended up with it, whatever file it came from."""
    if tokenizer is None:
        return {"eos_token_ids": config.eos_token_ids, "special_ids": []}
    data = tokenizer.guarded_json().encode()
    (folder / PROGRAMS_TOKENIZER).write_bytes(data)
    ends = {tokenizer.eos_token_id, *config.eos_token_ids}
    chat = tokenizer.template.describe()
    if chat:
        chat["template"] = _GENERATION_TAG.sub(r"\1with", chat["template"])
    return {
        "eos_token_ids": sorted(each for each in ends if each is not None and each >= 0),
        "tokenizer": (PROGRAMS_TOKENIZER, zlib.crc32(data)),
        "special_ids": sorted(tokenizer.special_ids),
        "chat": chat,
    }


def write_programs(
    folder: Path,
    config: ModelConfig,
    model: Model,
    rank: Rank,
    text: dict[str, Any],
    reserve: TokenizerReserve,
) -> None:
    formats = {name: form for name in model.weights if (form := rank.weights[name].format)}
    vectors = [name for name in model.weights if name not in formats]
    ids = {name: number for names in (formats, vectors) for number, name in enumerate(names)}
    footprint = NativeFootprint(model, formats)
    kv_type: KVType = "float32" if config.dtype == "float32" else "float16"
    content = {
        "vocab_size": model.vocab_size,
        "max_position": config.max_position,
        "long_after": model.long_after,
        "has_wide_keys": kv_type == "float32",
        "kv_groups": [
            asdict(each) | {"token_bytes": kv_bytes_per_token(each, kv_type)}
            for each in model.kv_groups
        ],
        "state_floats": model.state_floats,
        "rotaries": {
            # In text, every axis has the same position.
            name: {key: it for key, it in vars(each).items() if it is not None and key != "axes"}
            for name, each in model.rotaries.items()
        },
        "decoder": _traced(model.decoder, ids),
        "head": _traced(model.head, ids),
        "weights": _weights(footprint, rank, vectors),
        "costs": _costs(footprint, reserve),
        "text": text,
    }
    body = json.dumps(content, separators=(",", ":"), default=np.ndarray.tolist)
    envelope = f'{{"version":{VERSION},"crc32":{zlib.crc32(body.encode())},"content":{body}}}\n'
    (folder / PROGRAMS).write_text(envelope, encoding="ascii")


def _traced(program: Program, ids: dict[str, int]) -> dict[str, Any]:
    lowered, output = json.loads(Lowered(program, ids).json), program.output
    assert output
    for op in lowered["ops"]:
        next(iter(op.values())).pop("source")
    return {
        "inputs": list(program.inputs),
        "measures": lowered.pop("measuring_inputs"),
        "columns": (output.start, output.start + output.width),
        "program": lowered,
    }


def _weights(footprint: NativeFootprint, rank: Rank, vectors: list[str]) -> dict[str, Any]:
    specs, entries = footprint.model.weights, rank.weights
    paged = {entries[each.name].extent for each in footprint.groups if may_be_paged(each)}
    forms = {form: at for at, form in enumerate(dict.fromkeys(footprint.formats.values()))}
    return {
        "files": list(rank.file_sizes),
        "extents": [(*each, number in paged) for number, each in enumerate(rank.extents)],
        "formats": list(map(asdict, forms)),
        "matrices": [
            (
                entries[name][:2],
                forms[form],
                specs[name].shape,
                entries[order_name(specs[name])][:2] if form.reordered else None,
            )
            for name, form in footprint.formats.items()
        ],
        "vectors": [(entries[name][:2], specs[name].shape[0]) for name in vectors],
    }


def _costs(footprint: NativeFootprint, reserve: TokenizerReserve) -> dict[str, Any]:
    def settings(num_tokens: int, num_threads: int = 0) -> BackendSettings:
        logits_rows = min(num_tokens, _STEP_TOKENS[-1]) // 16
        sizes = num_tokens, num_tokens, num_tokens, logits_rows, num_threads
        return BackendSettings("native", "cpu", "float32", "float32", 16, (), *sizes)

    def working_bytes(num_tokens: int, num_threads: int = 0) -> int:
        return sum(vars(footprint.workspace(settings(num_tokens, num_threads), {})).values())

    def step(num_tokens: int) -> tuple[int, ...]:
        sized = settings(num_tokens)
        arena_bytes = footprint.arena_bytes(sized)
        return num_tokens, sized.logits_rows, working_bytes(num_tokens), arena_bytes

    paged = list(filter(may_be_paged, footprint.groups))
    lists = EXPERT_MATRIX_BYTES // 2 * len(footprint.formats)
    slot_bytes = max((each.slot_bytes for each in paged), default=0)
    return {
        "runtime": reserve.resident_bytes + lists,
        "opening": max(reserve.loading_bytes, reserve.resident_bytes) + lists,
        "thread": _STACK_BYTES + working_bytes(32, 1) - working_bytes(32),
        "weights": footprint.weights_bytes,
        "pageable": sum(each.num_bytes for each in paged),
        "least_pool": least_slots(footprint.model, paged) * slot_bytes,
        "steps": [step(each) for each in _STEP_TOKENS],
        "paged_steps": [step(LONGEST_STEP_TOKENS // 2), step(LONGEST_STEP_TOKENS)],
    }
