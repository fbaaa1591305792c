"""What config.json and generation_config.json say about a model."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from snugllm.config.engine_args import EngineArgs
from snugllm.config.files import ModelFiles, read_json
from snugllm.config.gguf import locate, settings
from snugllm.config.gguf.model import GgufFile, GgufModel, read_model
from snugllm.config.overrides import merged, overridden, text_sections
from snugllm.config.pooling import Pooling, for_pooling
from snugllm.config.sharded import MANIFEST, MARKER, PACKED, VOCABULARY
from snugllm.errors import ConfigError, ModelError

if TYPE_CHECKING:
    from snugllm.graph.weights import FloatType

_LENGTH_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "max_target_positions",
    "max_sequence_length",
    "max_seq_length",
)
# Gemma 3's published configs leave out every value that equals the default.
_GEMMA3_POSITIONS = 131072
_FALLBACK_POSITIONS = 2048
_SHARED_WITH_DRAFT = (
    *("hf_token", "download_dir", "dtype", "kv_cache_dtype", "block_size", "weight_cache"),
    *("enable_prefix_caching", "device", "backend", "num_threads", "enforce_eager"),
    *("compilation_config", "memory_budget", "gpu_memory_utilization"),
)
_TIE_KEYS = ("tie_word_embeddings", "tie_embedding")
# Torch's wrappers subclass the model's class under such a name, which is then saved.
_WRAPPED = re.compile(r"^(FSDP|DDP|Replicate)+(?=[A-Z])")


@dataclass(frozen=True, eq=False)
class ModelConfig:
    name: str
    files: ModelFiles
    hf: Mapping[str, Any]
    """config.json, after `hf_overrides`."""
    text: Mapping[str, Any]
    """The text model's section, laid over the top level, where older configs keep its fields."""
    architecture: str
    dtype: FloatType
    max_position: int
    """The longest sequence that the model itself allows."""
    generation: Mapping[str, Any]
    """The checkpoint's generation_config.json, or nothing."""
    gguf: GgufModel | None = None
    """If the model is one. `hf` and `generation` are then rebuilt from it."""
    pooling: Pooling | None = None
    """If the model is to give vectors or scores rather than text."""
    predicts_ahead: bool = False
    """Whether its head for multi-token prediction is to be loaded."""
    draft: tuple[EngineArgs, ModelConfig] | None = None

    @property
    def eos_token_ids(self) -> tuple[int, ...]:
        """The tokens that end generation, beside the tokenizer's own end-of-sequence token."""
        ids = self.generation.get("eos_token_id", self.text.get("eos_token_id"))
        listed = map(_as_int, ids if isinstance(ids, list) else [ids])
        return tuple(i for i in listed if isinstance(i, int))

    @property
    def continues_text(self) -> bool:
        return not (self.pooling or self.hf.get("is_encoder_decoder"))

    @property
    def is_saved(self) -> bool:
        """Whether it is a folder that snugllm wrote."""
        has_manifest = self.files.is_local and any(map(self.files.path, (PACKED, MANIFEST)))
        return self.gguf is None and (MARKER in self.hf or has_manifest)

    def tokenizer_files(self, args: EngineArgs) -> ModelFiles | GgufFile:
        if args.tokenizer in (None, args.model) and args.tokenizer_revision is None:
            if self.hf.get(MARKER) == VOCABULARY:
                return GgufFile(self.files, VOCABULARY)
            return self.gguf.first if self.gguf else self.files
        name, open_files = args.tokenizer or args.model, _opener(args, args.tokenizer_revision)
        if named := locate.find_named(name, open_files):
            return GgufFile(*named)
        files = open_files(name)
        return GgufFile(files, VOCABULARY) if files.is_local and files.path(VOCABULARY) else files


def load_model_config(args: EngineArgs) -> ModelConfig:
    """Reads the two small files or a GGUF header, and downloads nothing else."""
    files, gguf = _find_model(args)
    if args.hf_config_path is not None:
        hf = _read_config(_opener(args, None)(args.hf_config_path))
    else:
        hf = settings.model_settings(gguf) if gguf else _read_config(files)
    if gguf:
        hf = merged(hf, found := settings.tensor_settings(gguf))
        hf = merged(hf, dict.fromkeys(text_sections(hf), found))
    hf = overridden(hf, args.hf_overrides or {})
    sections = text_sections(hf)
    text = {**hf, **hf[sections[0]]} if sections else hf
    config = ModelConfig(
        name=args.model,
        files=files,
        hf=hf,
        text=text,
        architecture=_architecture(args.model, hf),
        dtype=_dtype(args.dtype, hf, text),
        max_position=_max_position(args.model, text),
        generation=(settings.generation_settings(gguf) if gguf else read_generation_config(files))
        or {},
        gguf=gguf,
    )
    return with_speculation(args, for_pooling(args, config))


def with_speculation(args: EngineArgs, config: ModelConfig) -> ModelConfig:
    """Follows `args` in all that concerns drafts. A draft's config that it has read is kept."""
    if (speculation := args.speculation) is None:
        return replace(config, predicts_ahead=False, draft=None)
    if not config.continues_text:
        raise ConfigError(
            f"{config.name} does not continue a text, so nothing can be guessed for it. Remove "
            "speculative_config."
        )
    if not speculation.draft:
        return replace(config, predicts_ahead=speculation.method == "mtp")
    shared = {name: getattr(args, name) for name in _SHARED_WITH_DRAFT}
    shared["load_format"] = "dummy" if args.load_format == "dummy" else "auto"
    draft = EngineArgs(**shared | dict(speculation.draft), language_model_only=True)
    own = config.draft[1] if config.draft else load_model_config(draft)
    if own.is_saved:
        draft = draft.replace(dtype="auto")
        own = own if config.draft else load_model_config(draft)
    if not own.continues_text:
        raise ConfigError(f"{own.name} does not continue a text. Choose another draft model.")
    if draft.tensor_parallel_size > 1:
        raise ConfigError(
            f"The draft model {own.name} was packed for {draft.tensor_parallel_size} ranks. "
            "Pack it for one, or give the original."
        )
    return replace(config, draft=(draft, own))


def _opener(args: EngineArgs, revision: str | None) -> locate.OpenFiles:
    return partial(
        ModelFiles, revision=revision, token=args.hf_token, download_dir=args.download_dir
    )


def _find_model(args: EngineArgs) -> tuple[ModelFiles, GgufModel | None]:
    open_files, asked = (
        _opener(args, args.revision),
        "gguf" in (args.load_format, args.quantization),
    )
    files, name = locate.find_named(args.model, open_files) or (open_files(args.model), None)
    if name is None and (asked or _lacks_checkpoint(files)):
        name = locate.find_within(files)
    if name is None:
        if args.load_format == "gguf":
            raise ConfigError(f"load_format is 'gguf', but {files.name} holds no GGUF file.")
        return files, None
    if args.load_format not in ("auto", "gguf", "dummy"):
        raise ConfigError(f"{name} is a GGUF file. Leave load_format={args.load_format!r} out.")
    gguf = read_model(GgufFile(files, name))
    files.need_only(gguf.file_sizes)
    return files, gguf


def _lacks_checkpoint(files: ModelFiles) -> bool:
    """GGUF files often come with a config.json, and with no other weights."""
    present = files.present_paths()
    if any(each.endswith(".gguf") for each in present):
        endings = (".safetensors", ".safetensors.index.json", PACKED)
        return not any("/" not in each and each.endswith(endings) for each in present)
    return ("gguf" in files.name.lower() and not files.is_complete) or not files.first(
        "config.json"
    )


def _read_config(files: ModelFiles) -> dict[str, Any]:
    if path := files.first("config.json"):
        return read_json(path)
    if "adapter_config.json" in files.names():
        raise ModelError(
            f"{files.name} is a LoRA adapter. Load its base model with enable_lora=True and give "
            "it as a LoRARequest or in --lora-modules, or merge it into that model."
        )
    raise ModelError(f"{files.name} has no config.json. {files.missing_file_advice()}")


def read_generation_config(files: ModelFiles) -> dict[str, Any] | None:
    found = files.json("generation_config.json")
    return found and {key: _as_int(value) for key, value in found.items()}


def untying_overrides(config: ModelConfig, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """`overrides`, with the head untied wherever config.json could tie it."""
    untied = dict.fromkeys(_TIE_KEYS, False)
    sections = text_sections(config.hf)
    return {
        **overrides,
        **untied,
        **{key: {**overrides.get(key, {}), **untied} for key in sections},
    }


def overflows_float16(text: Mapping[str, Any]) -> bool:
    """Gemma 3's residual stream grows to ten times float16's largest number."""
    return str(text.get("model_type")).startswith("gemma3")


def _as_int(value: Any) -> Any:
    """Some tools write every number with a point."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _architecture(name: str, hf: Mapping[str, Any]) -> str:
    names = hf.get("architectures")
    if isinstance(names, list | tuple) and names and isinstance(names[0], str):
        return _WRAPPED.sub("", names[0]).replace("LLaMA", "Llama")
    raise ModelError(
        f"The config.json of {name} names no architecture. Give one, as in "
        'hf_overrides={"architectures": ["LlamaForCausalLM"]}.'
    )


def _dtype(asked: str, hf: Mapping[str, Any], text: Mapping[str, Any]) -> FloatType:
    stored = (each.get(key) for each in (hf, text) for key in ("dtype", "torch_dtype"))
    name = next(filter(None, stored), None) if asked == "auto" else asked
    # Sharded state is held as it was saved. Other float32 checkpoints are halved unless asked.
    if name == "float32" and (asked == "float32" or MARKER in hf):
        return "float32"
    if name == "float16" and overflows_float16(text) and MARKER not in hf:
        if asked == "auto":
            return "bfloat16"
        raise ConfigError(
            "dtype='float16' cannot run Gemma 3, whose activations overflow it. "
            "Use dtype='bfloat16', or 'float32'."
        )
    return "float16" if name == "float16" else "bfloat16"


def _max_position(name: str, text: Mapping[str, Any]) -> int:
    keys = ["model_max_length"] if text.get("model_max_length") else _LENGTH_KEYS
    lengths = {key: _as_int(text[key]) for key in keys if text.get(key) is not None}
    for key, length in lengths.items():
        if not isinstance(length, int) or length < 2:
            raise ModelError(
                f"The config.json of {name} gives {key} as {length!r}, which is no length. "
                "Correct it there or with hf_overrides."
            )
    if str(text.get("model_type")).startswith(("gemma3", "gemma4")):
        return int(min(lengths.values(), default=_GEMMA3_POSITIONS))
    length = min(lengths.values(), default=_FALLBACK_POSITIONS)
    rope = text.get("rope_scaling") or text.get("rope_parameters")
    if isinstance(rope, Mapping) and isinstance(rope.get("factor"), int | float):
        kind = rope.get("rope_type", rope.get("type"))
        original = _as_int(rope.get("original_max_position_embeddings"))
        if kind == "linear":
            length = max(length, length * rope["factor"])
        elif kind == "yarn" and isinstance(original, int):
            length = max(length, original * rope["factor"])
    return int(min(length, 2**31 - 1))
