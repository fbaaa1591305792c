"""Matches a model's weights to a checkpoint's tensors, so that none is missing or left over."""

import re
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace

from snugllm.config import ModelConfig
from snugllm.errors import ModelError
from snugllm.graph.model import Model
from snugllm.graph.weights import WeightSpec
from snugllm.weights.schemes import Scheme
from snugllm.weights.sources.checkpoint import Checkpoint, published_name
from snugllm.weights.storage import FLOAT_TYPES, Storage, TensorSpec, bad_tensor, module_name
from snugllm.weights.tensor_file import StoredTensor

# Activations and the KV cache are scaled at run time, so their calibrated scales go unused.
_CALIBRATION = re.compile(r"\.(input|output|activation|prob|[qkv]|kv)_(scale|zero_point)$")
NO_HEAD = "It has no prediction head. Use the speculative method 'ngram', or a draft model."
_QUANTIZED = re.compile(
    r"\.(qweight|qzeros|scales|g_idx|weight_(packed|shape|scale|scale_inv|zero_point|g_idx))$"
)
HEAD = re.compile(r"(.*\.)?(lm_head|proj_out|language_model\.output)\.(q?weight|weight_packed)")
# What torch.compile, FSDP, activation checkpointing and PEFT put anywhere in a name.
_WRAPPERS = (
    r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|base_layer)\.",
    "",
)
_DEEPEST_PREFIX = 8
_NAMES_SHOWN = 5


def open_checkpoint(config: ModelConfig, model: Model, stack: ExitStack) -> Checkpoint:
    """The model may have been saved from within a wrapper, or as its body alone."""
    banks = {spec.bank for spec in model.weights.values() if spec.bank}
    checkpoint = Checkpoint(config, (_WRAPPERS, *model.renames), stack, banks)
    wanted = {module_name(spec) for spec in model.weights.values() if "experts." not in spec.tensor}
    stored = list({re.sub(*_WRAPPERS, checkpoint.stored_name(name)) for name in checkpoint})

    def count_known(mend: tuple[str, str]) -> int:
        names = (published_name(name, (mend, *model.renames)) for name in stored)
        return len(wanted.intersection(name.rpartition(".")[0] for name in names))

    unchanged = ("^", "")
    if 2 * count_known(unchanged) > len(wanted):
        return checkpoint
    parts = min(stored, default="").split(".")[:_DEEPEST_PREFIX]
    prefixes = (".".join(parts[:count]) for count in range(1, len(parts)))
    mends = [
        unchanged,
        (r"^(?!lm_head\.)", "model."),
        *((rf"^{re.escape(it)}\.", "") for it in prefixes),
    ]
    return Checkpoint(
        config, (_WRAPPERS, max(mends, key=count_known), *model.renames), stack, banks
    )


def find_tied_embedding(model: Model, checkpoint: Checkpoint) -> None:
    """A tied pair is saved once, and some tools keep the head's name rather than the table's."""
    specs = model.weights.values()
    if any(spec.role == "head" for spec in specs):
        return
    heads = [name for name in checkpoint if HEAD.fullmatch(name) and name.endswith(".weight")]
    for spec in specs:
        if spec.role == "embedding" and spec.tensor not in checkpoint and len(heads) == 1:
            table = f"{module_name(spec)}."
            if not any(name.startswith(table) for name in checkpoint):
                checkpoint.rename(heads[0], spec.tensor)


def settle_storages(
    model: Model, checkpoint: Checkpoint, scheme: Scheme | None, planned: Mapping[str, Storage]
) -> dict[str, Storage]:
    """Corrects the config's account of which matrices are quantized, where the tensors differ.

    Quantizers skip layers, or reach into encoders, without always recording it.
    """
    only = scheme.storages[0] if scheme and len(scheme.storages) == 1 else None
    settled = {}
    for name, spec in model.weights.items():
        storage = planned.get(name, only)
        if storage is None or spec.role == "vector":
            continue
        marks = {part.name for part in storage.parts(spec).values()} - {spec.tensor}
        if any(mark in checkpoint for mark in marks) or (
            name in planned
            and not (spec.tensor in checkpoint and checkpoint[spec.tensor].dtype in FLOAT_TYPES)
        ):
            settled[name] = storage
    return settled


def account(
    model: Model,
    checkpoint: Checkpoint,
    storages: Mapping[str, Storage],
    *,
    title: str,
    quantized: bool,
) -> dict[str, dict[str, StoredTensor]]:
    """Each weight's tensors, by purpose. Names are checked before any file is downloaded."""
    parts = {name: _parts(spec, storages.get(name)) for name, spec in model.weights.items()}
    wanted = {part.name: part for each in parts.values() for part in each.values()}
    # AutoGPTQ writes a bias of zeros for layers that have none.
    biases = {f"{module_name(model.weights[name])}.bias" for name in storages} - wanted.keys()
    biases = {it for it in biases if not any(re.match(pattern, it) for pattern in model.unused)}
    expected = {*wanted, *biases}
    for name in wanted:
        # Mistral's FP8 files name a whole matrix's scale as others name those of its blocks.
        if name.endswith("_scale") and name not in checkpoint and f"{name}_inv" in checkpoint:
            checkpoint.rename(f"{name}_inv", name)
    missing = [name for name, part in wanted.items() if part.required and name not in checkpoint]
    _check_names(model, checkpoint, missing, expected, title, quantized)
    checkpoint.fetch(name for name in expected if name in checkpoint)
    # A file may hold more than the index admits.
    _check_names(model, checkpoint, [], expected, title, quantized)
    for name in sorted(biases):
        if name in checkpoint:
            _check_zero_bias(checkpoint[name])
    return {
        name: {
            purpose: _checked(checkpoint[part.name], part)
            for purpose, part in each.items()
            if part.name in checkpoint
        }
        for name, each in parts.items()
    }


def _parts(spec: WeightSpec, storage: Storage | None) -> dict[str, TensorSpec]:
    if storage:
        return storage.parts(spec)
    return {"values": TensorSpec(spec.tensor, FLOAT_TYPES, (spec.stored_shape,))}


def _check_names(
    model: Model,
    checkpoint: Checkpoint,
    missing: list[str],
    expected: set[str],
    title: str,
    quantized: bool,
) -> None:
    def unused(name: str) -> bool:
        weight = _QUANTIZED.sub(".weight", name)
        return bool(quantized and _CALIBRATION.search(name)) or (
            (name == weight or weight not in expected)
            and any(re.match(pattern, weight) for pattern in model.unused)
        )

    extra = [name for name in checkpoint if name not in expected and not unused(name)]
    if not missing and not extra:
        return
    problems = [f"lacks {_listed(missing)}"] if missing else []
    if extra:
        problems.append(f"has the unexpected {_listed(map(checkpoint.stored_name, extra))}")
    cure = "Fetch it again, and check that config.json and hf_overrides describe these weights."
    if missing and model.drafter and all(name.startswith("mtp.") for name in missing):
        cure = NO_HEAD
    if not quantized and any(map(_QUANTIZED.search, extra)):
        cure = (
            "It looks quantized, but config.json has no quantization_config. Add one, or pass "
            "quantization='gptq' or 'awq' if the settings are in a file of their own."
        )
    raise ModelError(f"The checkpoint {title} {', and '.join(problems)}. {cure}")


def _listed(names: Iterable[str]) -> str:
    ordered = sorted(set(names))
    rest = len(ordered) - _NAMES_SHOWN
    noun = "tensor" if len(ordered) == 1 else "tensors"
    return f"{noun} {', '.join(ordered[:_NAMES_SHOWN])}" + (f" and {rest} more" if rest > 0 else "")


def _checked(tensor: StoredTensor, part: TensorSpec) -> StoredTensor:
    cure = "Check that config.json and hf_overrides describe these weights"
    if tensor.dtype not in part.dtypes:
        raise bad_tensor(tensor, f"is {tensor.dtype}, not {' or '.join(part.dtypes)}", cure)
    for shape in part.shapes:
        if tensor.shape == (1,) * (len(tensor.shape) - len(shape)) + shape:
            return replace(tensor, shape=shape)
    raise bad_tensor(tensor, f"has shape {list(tensor.shape)}, not {list(part.shapes[0])}", cure)


def _check_zero_bias(tensor: StoredTensor) -> None:
    if tensor.dtype not in FLOAT_TYPES or tensor.read_all().any():
        raise bad_tensor(
            tensor,
            "is unexpected: by config.json this layer has no bias",
            "Check that config.json describes these weights",
        )
