"""Whether a model gives vectors rather than text, and how its files say to make them."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, get_args

from snugllm.config import kinds
from snugllm.config.files import ModelFiles, read_json_value
from snugllm.config.section import Section
from snugllm.config.spelling import did_you_mean
from snugllm.errors import ConfigError, ModelError
from snugllm.record import record

if TYPE_CHECKING:
    from snugllm.config.engine_args import EngineArgs
    from snugllm.config.model_config import ModelConfig

Task = Literal["embed", "classify", "token_embed", "token_classify"]

ABLE: dict[Task, tuple[Task, ...]] = {
    "embed": ("embed", "token_embed"),
    "classify": ("classify",),
    "token_classify": ("token_classify",),
}
"""What a model of each kind can be asked for."""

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
    task: str | None = None
    """`token_embed` makes that the default of `encode`, and scores by late interaction."""

    def __post_init__(self) -> None:
        mode = kinds.Choice(tuple(each.lower() for each in _POOLING_TYPES))
        task = kinds.Choice(get_args(Task))
        checks: tuple[kinds.Kind, ...] = (mode, mode, kinds.boolean, kinds.Count(), task)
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


@record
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
    usual_task: str | None = None
    """For a request that names none, if not `task`."""
    answers: tuple[str | int, ...] = ()
    """The tokens whose logits stand for a classifier. For one label, the last less any other."""
    chats: bool = False
    """Whether every text goes through the chat template."""
    has_score_template: bool = False
    chat_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    pad_id: int | None = None
    """RoBERTa gives this token a position of its own, and counts the others from just past it."""
    files: tuple[str, ...] = ()
    """Those of sentence-transformers, which a copy of the model needs."""

    @property
    def first_position(self) -> int:
        return 0 if self.pad_id is None else self.pad_id + 1


def for_pooling(args: EngineArgs, config: ModelConfig) -> ModelConfig:
    """The same config, unless the model is to pool."""
    pooling = _read(args, config.files, config.hf, config.architecture)
    if pooling is None:
        return config
    longest, dtype = config.max_position, config.dtype
    if pooling.family in ENCODERS:
        longest -= pooling.first_position
        # Their numbers are small, and float16 keeps three more bits of them.
        if args.dtype == "auto" and dtype == "bfloat16" and not config.is_saved:
            dtype = "float16"
    if (args.max_model_len or -1) < 0:
        longest = min(longest, pooling.max_length or longest)
    return dataclasses.replace(config, pooling=pooling, max_position=longest, dtype=dtype)


def _read(
    args: EngineArgs, files: ModelFiles, hf: Mapping[str, Any], architecture: str
) -> Pooling | None:
    """None for a model that is to generate."""
    match = _ARCHITECTURE.fullmatch(architecture)
    family, ending = match.groups() if match else (architecture, "")
    asked = args.runner == "pooling" or args.convert in ("embed", "classify")
    # InternVL's name, and GPT-2's, end like an embedder's.
    named = ending in _TASKS and not family.endswith(("Chat", "LMHead"))
    if args.runner == "generate" and (named or asked):
        cause = f"convert is {args.convert!r}" if asked else f"{args.model} is a {architecture}"
        raise ConfigError(f"runner is 'generate', but {cause}. Leave runner unset.")
    if not (asked or named or (args.runner == "auto" and match and files.path("modules.json"))):
        if args.pooler_config is not None:
            raise ConfigError("pooler_config is for a pooling model. Set runner='pooling' too.")
        return None
    listed = files.path("modules.json")
    stages = _stages(files, read_json_value(listed) if listed else [])
    config, answers = Section(hf), _answers(Section(hf), files, stages)
    task = "classify" if answers else _TASKS.get(ending, "embed")
    if args.convert == "classify" and task == "embed":
        raise ConfigError(
            f"convert is 'classify', but {args.model} is a {architecture}, which has no "
            "classifier. Use a checkpoint of a ...ForSequenceClassification, or name the model's "
            "answers with hf_overrides={'classifier_from_token': ['no', 'yes']}."
        )
    if args.convert == "embed" or task == "embed":
        mean = family in ENCODERS or ending != "ForCausalLM"
        found = Pooling(family, "embed", ("mean" if mean else "lasttoken",), activation="Normalize")
    else:
        found = _classifier(family, task, config, _section(files, _SETTINGS), answers)
    found = _with_text_settings(_with_stages(found, files, stages), files)
    if family in ENCODERS and family != "Bert":
        found = dataclasses.replace(found, pad_id=config.count("pad_token_id", 1, least=0))
    given = args.pooler_config or PoolerConfig()
    if mode := given.seq_pooling_type or given.pooling_type:
        found = dataclasses.replace(found, modes=(_POOLING_TYPES[mode],))
    if given.use_activation is not None:
        found = dataclasses.replace(found, use_activation=given.use_activation)
    if given.task not in (None, *ABLE[found.task]):
        raise ConfigError(
            f"pooler_config has task={given.task!r}, but {args.model} can do "
            f"{' and '.join(ABLE[found.task])}. Leave it out."
        )
    return dataclasses.replace(
        found,
        dimensions=given.dimensions,
        usual_task=given.task,
        has_score_template=args.chat_template is not None,
    )


_SETTINGS, _TEXT_SETTINGS = "config_sentence_transformers.json", "sentence_bert_config.json"
_FUNCTIONS = ("Identity", "Sigmoid", "Tanh", "ReLU")


def _section(files: ModelFiles, name: str) -> Section:
    return Section(files.json(name) or {}, name)


def _function(section: Section, key: str, default: str | None = None) -> str:
    """A torch class, named with its module."""
    if (name := str(section.get(key, default)).rpartition(".")[2]) not in _FUNCTIONS:
        raise section.invalid(key, f"one of torch.nn's {', '.join(_FUNCTIONS)}")
    return name


def _stages(files: ModelFiles, listed: object) -> list[tuple[str, str]]:
    """The class and the folder of each."""
    if not isinstance(listed, list) or not all(isinstance(each, dict) for each in listed):
        raise ModelError(f"The modules.json of {files.name} must be a list of objects. Mend it.")
    return [(str(it.get("type")).rpartition(".")[2], str(it.get("path") or "")) for it in listed]


def _stage_config(files: ModelFiles, folder: str) -> Section:
    files.fetch([name := f"{folder}/config.json"])
    return _section(files, name)


def _answers(
    config: Section, files: ModelFiles, stages: list[tuple[str, str]]
) -> tuple[str | int, ...]:
    """As sentence-transformers or vLLM names them."""
    if folder := dict(stages).get("LogitScore"):
        stage = _stage_config(files, folder)
        keys = ["false_token_id"] * stage.has("false_token_id") + ["true_token_id"]
        return tuple(stage.count(key, least=0) for key in keys)
    tokens = config.get("classifier_from_token", [])
    if not isinstance(tokens, list | tuple) or not all(isinstance(each, str) for each in tokens):
        raise config.invalid("classifier_from_token", "a list of tokens, such as ['no', 'yes']")
    return tuple(tokens)


def _classifier(
    family: str, task: Task, config: Section, settings: Section, answers: tuple[str | int, ...]
) -> Pooling:
    names = config.child("id2label")
    count = len(names.values) or config.count("num_labels", 2)
    if count > 1 << 16:
        raise config.invalid("num_labels", f"at most {1 << 16}")
    labels = tuple(str(names.get(str(index), f"LABEL_{index}")) for index in range(count))
    if answers:
        methods = {"from_2_way_softmax": True, "no_post_processing": False}
        is_one = config.choice("method", methods, "from_2_way_softmax") and len(answers) <= 2
        labels = tuple(map(str, answers[-1:] if is_one else answers))
    count, problem = len(labels), config.get("problem_type")
    activation = "Sigmoid" if count == 1 or problem == "multi_label_classification" else "Softmax"
    activation = "Identity" if problem == "regression" and count > 1 else activation
    for section, key in (
        (config, "sbert_ce_default_activation_function"),
        (config.child("sentence_transformers"), "activation_fn"),
        (settings, "activation_fn"),
    ):
        activation = _function(section, key) if section.has(key) else activation
    mode = "cls" if family in ENCODERS else "lasttoken"
    return Pooling(family, task, (mode,), activation=activation, labels=labels, answers=answers)


def _with_stages(found: Pooling, files: ModelFiles, stages: list[tuple[str, str]]) -> Pooling:
    """Follows modules.json: a transformer, then pooling, dense layers and normalising."""
    names = [name for name, _ in stages]
    rest = "( Pooling( Dense)*( Normalize)?)?" if found.task == "embed" else "( LogitScore)?"
    if stages and (stages[0][1] or not re.fullmatch(f"Transformer{rest}", " ".join(names))):
        raise ModelError(
            f"The modules.json of {files.name} lists {', '.join(names):.200}. snugllm runs a "
            "Transformer in the model's own folder, followed in an embedder by Pooling, any Dense "
            "and Normalize, and in a reranker by LogitScore. Choose another model."
        )
    changes: dict[str, Any] = {"dense": ()}
    used = [name for name in ("modules.json", _SETTINGS, _TEXT_SETTINGS) if files.path(name)]
    for name, folder in stages:
        if name in ("Pooling", "Dense", "LogitScore"):
            section = _stage_config(files, folder)
            used.append(f"{folder}/config.json")
        if name == "Dense":
            used.append(f"{folder}/model.safetensors")
            changes["dense"] += (_dense(section, used[-1]),)
        elif name == "Pooling":
            changes["modes"] = _modes(section)
            changes["pools_prompt"] = section.flag("include_prompt", True)
            changes["use_activation"] = "Normalize" in names
    return dataclasses.replace(found, files=tuple(used), **changes)


def _with_text_settings(found: Pooling, files: ModelFiles) -> Pooling:
    text, settings = _section(files, _TEXT_SETTINGS), _section(files, _SETTINGS)
    changes: dict[str, Any] = {"lower_case": text.flag("do_lower_case")}
    if text.has("max_seq_length"):
        changes["max_length"] = text.count("max_seq_length", least=2)
    elif isinstance(most := _section(files, "tokenizer_config.json").get("model_max_length"), int):
        changes["max_length"] = max(most, 2)
    processing = text.child("processing_kwargs")
    processing.require_off("text", "common")
    if text.child("modality_config").has("message"):
        changes |= {"chats": True, "chat_options": processing.child("chat_template").values}
    if settings.has("default_prompt_name"):
        prompts = settings.child("prompts").values
        changes["prompt"] = str(settings.choice("default_prompt_name", prompts))
    return dataclasses.replace(found, **changes)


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
