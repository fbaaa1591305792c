"""Whether a model gives vectors rather than text, and how its files say to make them."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from snugllm.config import kinds
from snugllm.config.files import ModelFiles, read_json_value
from snugllm.config.section import Section
from snugllm.config.spelling import did_you_mean
from snugllm.errors import ConfigError, ModelError

if TYPE_CHECKING:
    from snugllm.config.engine_args import EngineArgs
    from snugllm.config.model_config import ModelConfig

Task = Literal["embed", "classify", "token_embed", "token_classify"]

# The flags of older files, in the order in which their results are joined.
_MODE_FLAGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_POOLING_TYPES = {"CLS": "cls", "MEAN": "mean", "LAST": "lasttoken"}
_TASKS: dict[str, Task] = {
    "Model": "embed",
    "ForMaskedLM": "embed",
    "ForSequenceClassification": "classify",
    "ForTokenClassification": "token_classify",
}
_ARCHITECTURE = re.compile(rf"(\w+?)({'|'.join(_TASKS)}|ForCausalLM)")
ENCODERS = ("Bert", "Roberta", "XLMRoberta", "Camembert")
"""The families that have no decoder."""


@dataclass(frozen=True, kw_only=True)
class PoolerConfig:
    """Replaces what the model's own files say. None leaves that as it is."""

    pooling_type: str | None = None
    """`CLS`, `MEAN` or `LAST`."""
    seq_pooling_type: str | None = None
    """The same, under vLLM's newer name."""
    use_activation: bool | None = None
    """Whether embeddings have unit length, and a classifier gives probabilities."""
    dimensions: int | None = None
    """How many of an embedding's first dimensions to keep."""

    def __post_init__(self) -> None:
        mode = kinds.Choice(tuple(each.lower() for each in _POOLING_TYPES))
        checks: tuple[kinds.Kind, ...] = (mode, mode, kinds.boolean, kinds.Count())
        for field, check in zip(dataclasses.fields(self), checks, strict=True):
            if (value := getattr(self, field.name)) is not None:
                try:
                    value = check(value.lower() if isinstance(value, str) else value)
                except ValueError as error:
                    raise ConfigError(kinds.explain(field.name, value, error)) from None
                object.__setattr__(self, field.name, value.upper() if check is mode else value)


def parse_pooler_config(value: object) -> PoolerConfig:
    if isinstance(value, PoolerConfig):
        return value
    given, known = kinds.mapping(value), vars(PoolerConfig())
    for key in given.keys() - known.keys():
        hint = did_you_mean(key, known) or f" It takes {', '.join(known)}."
        raise ConfigError(f"pooler_config has no key {key!r}.{hint}")
    return PoolerConfig(**given)


@dataclass(frozen=True)
class Dense:
    """A small layer after the pooling, with a weight file of its own."""

    file: str
    shape: tuple[int, int]
    has_bias: bool
    activation: str


@dataclass(frozen=True)
class Pooling:
    family: str
    """The architecture without its ending: `Bert` or `Qwen3`."""
    task: Task
    modes: tuple[str, ...]
    """By sentence-transformers' names. Their results are joined."""
    dense: tuple[Dense, ...] = ()
    activation: str = "Identity"
    """What `use_activation` applies: `Normalize`, `Softmax`, or an element-wise function."""
    use_activation: bool = True
    dimensions: int | None = None
    labels: tuple[str, ...] = ()
    prompt: str = ""
    """Put before each text."""
    pools_prompt: bool = True
    lower_case: bool = False
    max_length: int | None = None


def for_pooling(args: EngineArgs, config: ModelConfig) -> ModelConfig:
    """The same config, unless the model is to pool."""
    pooling = _read(args, config.files, config.hf, config.architecture)
    if pooling is None:
        return config
    longest, dtype = config.max_position, config.dtype
    if pooling.family in ENCODERS:
        longest -= first_position(Section(config.hf), pooling.family)
        # Their numbers are small, and float16 keeps three more bits of them.
        dtype = "float16" if args.dtype == "auto" and dtype == "bfloat16" else dtype
    if (args.max_model_len or -1) < 0:
        longest = min(longest, pooling.max_length or longest)
    return dataclasses.replace(config, pooling=pooling, max_position=longest, dtype=dtype)


def first_position(config: Section, family: str) -> int:
    """RoBERTa counts positions from just past its padding token's id."""
    return 0 if family == "Bert" else config.count("pad_token_id", 1, least=0) + 1


def _read(
    args: EngineArgs, files: ModelFiles, hf: Mapping[str, Any], architecture: str
) -> Pooling | None:
    """None for a model that is to generate."""
    match = _ARCHITECTURE.fullmatch(architecture)
    family, ending = match.groups() if match else (architecture, "")
    asked = args.runner == "pooling" or args.convert in ("embed", "classify")
    # InternVL's name ends like an embedder's.
    named = ending in _TASKS and not family.endswith("Chat")
    if args.runner == "generate" and (named or asked):
        cause = f"convert is {args.convert!r}" if asked else f"{args.model} is a {architecture}"
        raise ConfigError(f"runner is 'generate', but {cause}. Leave runner unset.")
    if not (asked or named or (args.runner == "auto" and match and files.path("modules.json"))):
        if args.pooler_config is not None:
            raise ConfigError("pooler_config is for a pooling model. Set runner='pooling' too.")
        return None
    task = _TASKS.get(ending, "embed")
    if args.convert == "classify" and task == "embed":
        raise ConfigError(
            f"convert is 'classify', but {args.model} is a {architecture}, which has no "
            "classifier. Use a checkpoint of a ...ForSequenceClassification."
        )
    task = "embed" if args.convert == "embed" else task
    config = Section(hf)
    if task == "embed":
        mean = family in ENCODERS or ending != "ForCausalLM"
        found = Pooling(family, task, ("mean" if mean else "lasttoken",), activation="Normalize")
    else:
        found = _classifier(family, task, config, _section(files, _SETTINGS))
    stages = files.path("modules.json")
    found = _with_stages(found, files, read_json_value(stages) if stages else [])
    given = args.pooler_config or PoolerConfig()
    if mode := given.seq_pooling_type or given.pooling_type:
        found = dataclasses.replace(found, modes=(_POOLING_TYPES[mode],))
    if given.use_activation is not None:
        found = dataclasses.replace(found, use_activation=given.use_activation)
    return dataclasses.replace(found, dimensions=given.dimensions)


_SETTINGS = "config_sentence_transformers.json"
_FUNCTIONS = ("Identity", "Sigmoid", "Tanh", "ReLU")


def _section(files: ModelFiles, name: str) -> Section:
    return Section(files.json(name) or {}, name)


def _function(section: Section, key: str, default: str | None = None) -> str:
    """A torch class, named with its module."""
    if (name := str(section.get(key, default)).rpartition(".")[2]) not in _FUNCTIONS:
        raise section.invalid(key, f"one of torch.nn's {', '.join(_FUNCTIONS)}")
    return name


def _classifier(family: str, task: Task, config: Section, settings: Section) -> Pooling:
    names = config.child("id2label")
    count = len(names.values) or config.count("num_labels", 2)
    if count > 1 << 16:
        raise config.invalid("num_labels", f"at most {1 << 16}")
    labels = tuple(str(names.get(str(index), f"LABEL_{index}")) for index in range(count))
    problem = config.get("problem_type")
    activation = "Sigmoid" if count == 1 or problem == "multi_label_classification" else "Softmax"
    activation = "Identity" if problem == "regression" and count > 1 else activation
    for section, key in (
        (config, "sbert_ce_default_activation_function"),
        (config.child("sentence_transformers"), "activation_fn"),
        (settings, "activation_fn"),
    ):
        activation = _function(section, key) if section.has(key) else activation
    mode = "cls" if family in ENCODERS else "lasttoken"
    return Pooling(family, task, (mode,), activation=activation, labels=labels)


def _with_stages(found: Pooling, files: ModelFiles, stages: object) -> Pooling:
    """Follows modules.json: a transformer, then pooling, dense layers and normalising."""
    if not isinstance(stages, list) or not all(isinstance(each, dict) for each in stages):
        raise ModelError(f"The modules.json of {files.name} must be a list of objects. Mend it.")
    names = [str(each.get("type")).rpartition(".")[2] for each in stages]
    rest = "( Pooling( Dense)*( Normalize)?)?" if found.task == "embed" else ""
    if stages and not (
        re.fullmatch(f"Transformer{rest}", " ".join(names)) and not stages[0].get("path")
    ):
        raise ModelError(
            f"The modules.json of {files.name} lists {', '.join(names):.200}. snugllm runs a "
            "Transformer in the model's own folder, followed in an embedder by Pooling, any Dense "
            "and Normalize. Choose another model."
        )
    changes: dict[str, Any] = {"dense": ()}
    for name, stage in zip(names, stages, strict=True):
        folder = f"{stage.get('path')}/"
        if name in ("Pooling", "Dense"):
            files.fetch([f"{folder}config.json"])
            section = _section(files, f"{folder}config.json")
            if name == "Dense":
                changes["dense"] += (_dense(section, f"{folder}model.safetensors"),)
            else:
                changes["modes"] = _modes(section)
                changes["pools_prompt"] = section.flag("include_prompt", True)
                changes["use_activation"] = "Normalize" in names
    text, settings = _section(files, "sentence_bert_config.json"), _section(files, _SETTINGS)
    if text.has("max_seq_length"):
        changes["max_length"] = text.count("max_seq_length", least=2)
    elif isinstance(most := _section(files, "tokenizer_config.json").get("model_max_length"), int):
        changes["max_length"] = max(most, 2)
    if text.child("modality_config").has("message"):
        raise text.invalid("modality_config", "plain text, since chat input is not implemented")
    if settings.has("default_prompt_name"):
        changes["prompt"] = str(
            settings.choice("default_prompt_name", settings.child("prompts").values)
        )
    return dataclasses.replace(found, lower_case=text.flag("do_lower_case"), **changes)


def _modes(section: Section) -> tuple[str, ...]:
    flagged = [mode for key, mode in _MODE_FLAGS.items() if section.flag(f"pooling_mode_{key}")]
    modes = section.get("pooling_mode", flagged or "mean")
    modes = modes if isinstance(modes, list) else [modes]
    if not modes or any(each not in _MODE_FLAGS.values() for each in modes):
        raise section.invalid("pooling_mode", f"among {', '.join(_MODE_FLAGS.values())}")
    return tuple(modes)


def _dense(section: Section, file: str) -> Dense:
    section.require_off("use_residual")
    for key in ("module_input_name", "module_output_name"):
        section.choice(key, {"sentence_embedding": None}, "sentence_embedding")
    shape = section.count("out_features"), section.count("in_features")
    activation = _function(section, "activation_function", "Tanh")
    return Dense(file, shape, section.flag("bias", True), activation)
