"""Every engine argument: the one source for Python, flags, YAML and the table in the docs."""

from __future__ import annotations

import argparse
import dataclasses
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from snugllm.config import kinds
from snugllm.config.compilation import CompilationConfig, parse_compilation_config
from snugllm.config.harmless import HARMLESS, note_harmless
from snugllm.config.kinds import Choice, Count, Number, Several, Size, boolean, mapping, text
from snugllm.config.multimodal import parse_cache_bytes, parse_limits
from snugllm.config.pooling import PoolerConfig, parse_pooler_config
from snugllm.config.sharded import saved_rank_count
from snugllm.config.speculation import SHORTHANDS, Speculation, parse_speculation
from snugllm.config.spelling import did_you_mean
from snugllm.config.unsupported import UNSUPPORTED, refusal
from snugllm.errors import ConfigError
from snugllm.record import record

_Parser = TypeVar("_Parser", bound=argparse.ArgumentParser)

MODEL, MEMORY, BATCHING, MEDIA, DEVICES, SERVING = SECTIONS = (
    "Model",
    "Memory",
    "Batching",
    "Media",
    "Devices",
    "Serving",
)


class UnknownArgumentError(ConfigError, TypeError):
    """A keyword that is no engine argument. Also a TypeError, as Python's own would be."""


@record
class Argument:
    """What the command line and the docs need to know about one field of `EngineArgs`."""

    section: str
    kind: kinds.Kind
    help: str
    flags: tuple[str, ...] = ()
    """Spellings beside `--the-field-name`."""


def _arg(default: object, section: str, kind: kinds.Kind, help: str, *flags: str) -> Any:
    return dataclasses.field(
        default=default,
        repr=kind is not kinds.token,
        metadata={"argument": Argument(section, kind, help, flags)},
    )


def _device(value: object) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name := str(value).lower()):
        raise ValueError("must be auto, cpu, cuda or cuda:<index>")
    return name


_FLOAT_ALIASES = {"half": "float16", "fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}
_DTYPES = Choice(("auto", "bfloat16", "float16", "float32"), {**_FLOAT_ALIASES, "float": "float32"})
_KV_TYPES = Choice(
    (*_DTYPES.names, "fp8_e4m3", "fp8_e5m2", "int8"),
    {**_FLOAT_ALIASES, "fp8": "fp8_e4m3", "int8_per_token_head": "int8"},
)
_QUANTIZATIONS = Choice(
    (
        *("int8", "int6", "int5", "int4", "int3", "fp8", "fp8_per_tensor", "fp8_per_channel"),
        *("compressed-tensors", "awq", "gptq", "mxfp4", "gguf"),
    ),
    {
        "compressed_tensors": "compressed-tensors",
        **dict.fromkeys(("awq_marlin", "auto_awq"), "awq"),
        **dict.fromkeys(("gptq_marlin", "auto_gptq"), "gptq"),
    },
)
_LOAD_FORMATS = Choice(("auto", "safetensors", "gguf", "sharded_state", "dummy"), {"hf": "auto"})


# fmt: off
@dataclass(init=False, kw_only=True)
class EngineArgs:
    """The arguments of `LLM`, `AsyncLLM` and `plan`, checked and in their normal form.

    None means that the user left a setting to us, so that the plan may fit it to the budget.
    Scripts may assign to the fields, so an engine starts from `replace()`, which checks them again.
    """

    model: str = _arg(dataclasses.MISSING, MODEL, text,
        "A Hugging Face repository id, a local folder, a GGUF file, or `owner/repo:Q4_K_M`.")
    revision: str | None = _arg(None, MODEL, text,
        "The branch, tag or commit of the repository.")
    tokenizer: str | None = _arg(None, MODEL, text,
        "Another repository or folder to take the tokenizer and chat template from.")
    tokenizer_revision: str | None = _arg(None, MODEL, text,
        "The branch, tag or commit of the tokenizer.")
    tokenizer_mode: str = _arg("auto", MODEL, Choice(("auto", "hf", "slow")),
        "Accepted for compatibility. Every mode runs the checkpoint's own tokenizer.")
    skip_tokenizer_init: bool = _arg(False, MODEL, boolean,
        "Load no tokenizer. Prompts must then be token ids, and outputs have no text.")
    hf_token: str | bool | None = _arg(None, MODEL, kinds.token,
        "The token for gated and private repositories. Unset uses HF_TOKEN or the saved login.")
    download_dir: str | None = _arg(None, MODEL, text,
        "The folder that downloads are cached in. Unset uses the Hugging Face cache.")
    trust_remote_code: bool = _arg(False, MODEL, boolean,
        "Accepted for compatibility. Code from a repository is never run.")
    load_format: str = _arg("auto", MODEL, _LOAD_FORMATS,
        "How weights are read. `dummy` makes random ones and downloads none.")
    hf_config_path: str | None = _arg(None, MODEL, text,
        "Another repository or folder to take config.json from.")
    hf_overrides: Mapping[str, Any] | None = _arg(None, MODEL, mapping,
        "Values that replace those in config.json.")
    dtype: str = _arg("auto", MODEL, _DTYPES,
        "The type of unquantized weights. `auto` is the checkpoint's, or bfloat16 if that is "
        "float32.")
    quantization: str | None = _arg(None, MODEL, _QUANTIZATIONS,
        "Quantize weights while loading, with `int8`, `int6`, `int5`, `int4`, `int3` or `fp8`. A "
        "quantized checkpoint needs no option.", "-q")
    runner: str = _arg("auto", MODEL, Choice(("auto", "generate", "pooling")),
        "`pooling` gives vectors or scores rather than text. `auto` follows the model's files.")
    convert: str = _arg("auto", MODEL, Choice(("auto", "none", "embed", "classify")),
        "What a pooling model is to give, where its architecture does not say.")
    pooler_config: PoolerConfig | None = _arg(  # noqa: RUF009
        None, MODEL, parse_pooler_config,
        "A `PoolerConfig`, or a dict of its fields, in place of what the model's files say.")
    enable_lora: bool = _arg(False, MODEL, boolean,
        "Plan room for LoRA adapters, and accept requests that name one.")
    max_loras: int = _arg(1, MODEL, Count(1, 1024),
        "The most adapters in memory, and so in one batch. Requests for others wait.")
    max_lora_rank: int = _arg(16, MODEL, Count(1, 512),
        "The highest rank that an adapter may have.")
    chat_template: str | None = _arg(None, MODEL, text,
        "A Jinja chat template, or the path of one, in place of the model's.")
    trust_chat_control_tokens: bool = _arg(False, MODEL, boolean,
        "Read a control token's spelling in a chat message as that token, as vLLM does. A user or "
        "a tool's result can then forge a turn.")
    generation_config: str = _arg("auto", MODEL, text,
        "Where default sampling settings come from: `auto` for the model's "
        "generation_config.json, `vllm` for none, or a folder that holds such a file.")
    override_generation_config: Mapping[str, Any] | None = _arg(None, MODEL, mapping,
        "Values that replace those default sampling settings.")
    seed: int = _arg(0, MODEL, Count(0, 2**64 - 1),
        "Seeds the requests that bring no seed of their own.")
    max_logprobs: int = _arg(20, MODEL, Count(0, minus_one="all"),
        "The most logprobs that a request may ask for at each token. -1 lifts the cap.")

    memory_budget: int | None = _arg(None, MEMORY, Size(minimum=1 << 20),
        "The most memory to use, such as `1.5GiB`: for the whole process on a CPU, and for each "
        "device on CUDA. Unset sizes are fitted to it.")
    gpu_memory_utilization: float | None = _arg(None, MEMORY, Number(0, 1, exclusive=True),
        "The budget as a share of the device's memory, or of RAM on a CPU.",
        "--device-memory-utilization")
    kv_cache_memory_bytes: int | None = _arg(None, MEMORY, Size(),
        "The size of the KV cache on each rank. On a CPU it is a ceiling, committed on use.")
    num_gpu_blocks_override: int | None = _arg(None, MEMORY, Count(),
        "The size of the KV cache in blocks, on any device.")
    kv_cache_dtype: str = _arg("auto", MEMORY, _KV_TYPES,
        "The type of the KV cache. `fp8` and `int8` halve it, at a small cost in quality.")
    block_size: int | None = _arg(None, MEMORY, Count(),
        "Tokens in each block of the KV cache. Unset is 16.")
    enable_prefix_caching: bool = _arg(True, MEMORY, boolean,
        "Reuse the KV cache of earlier requests that began with the same tokens.")
    prefix_cache_idle_seconds: float = _arg(60.0, MEMORY, Number(0, 1e6),
        "After this long without a request, blocks kept only for the prefix cache and the "
        "working space go back to the OS.")
    weight_paging: str = _arg("auto", MEMORY, Choice(("auto", "all", "none")),
        "What stays on disk if the weights do not fit, with one rank on a CPU: for `auto`, experts "
        "and large lookup tables; for `all`, dense layers too.")
    weight_cache: bool = _arg(True, MEMORY, boolean,
        "Keep packed weights in SNUGLLM_CACHE, so that the next start is instant. Paging needs it, "
        "unless the model is a packed folder.")
    cpu_offload_gb: float = _arg(0.0, MEMORY, Number(),
        "GiB of weights for each GPU to keep in host memory instead.")
    enable_sleep_mode: bool = _arg(False, MEMORY, boolean,
        "Accepted for compatibility. `sleep()` always works.")

    max_model_len: int | None = _arg(None, BATCHING, Count(2, minus_one="auto"),
        "The most tokens in a prompt and its output together. Unset or -1 is the model's own "
        "limit, shortened to what memory holds.")
    max_num_seqs: int | None = _arg(None, BATCHING, Count(),
        "The most sequences that run at once. Others wait.")
    max_num_batched_tokens: int | None = _arg(None, BATCHING, Count(),
        "The most tokens in one step. A longer prompt is read in chunks.")
    enable_chunked_prefill: bool = _arg(True, BATCHING, boolean,
        "Whether a prompt may be split over steps. Without it, a step must hold max_model_len.")
    scheduling_policy: Literal["fcfs", "priority"] = _arg(
        "priority", BATCHING, Choice(("fcfs", "priority")),
        "`priority` serves lower priority numbers first, and equal ones in order of arrival. "
        "`fcfs` refuses requests that carry a priority.")
    speculative_config: Mapping[str, Any] | None = _arg(None, BATCHING, mapping,
        "Guess several tokens for each step, with the `method` `ngram` or `mtp`, or a draft "
        "`model`. The output stays the same.", "-sc")
    spec_method: str | None = _arg(None, BATCHING, text,
        "Short for `method` in speculative_config.")
    spec_model: str | None = _arg(None, BATCHING, text,
        "Short for `model` in speculative_config.")
    spec_tokens: int | None = _arg(None, BATCHING, Count(),
        "Short for `num_speculative_tokens` in speculative_config.")

    limit_mm_per_prompt: Mapping[str, Any] | None = _arg(None, MEDIA, mapping,
        "For `image`, `video` and `audio`: the most items in a prompt, or a dict of `count` and "
        "size hints. 0 turns a modality off.")
    language_model_only: bool = _arg(False, MEDIA, boolean,
        "Turn every modality off, so that no encoder is loaded.")
    mm_processor_kwargs: Mapping[str, Any] | None = _arg(None, MEDIA, mapping,
        "Settings of the model's media processor, such as `max_pixels`.")
    media_io_kwargs: Mapping[str, Any] | None = _arg(None, MEDIA, mapping,
        "Settings for decoding media files, by modality, such as a video's `num_frames`.")
    mm_processor_cache_gb: float | None = _arg(None, MEDIA, Number(),
        "GiB for the cache of preprocessed media. Unset is 4, shrunk to fit. 0 turns it off.")
    allowed_local_media_path: str | None = _arg(None, MEDIA, text,
        "The folder under which `file:` URLs may be read.")
    allowed_media_domains: tuple[str, ...] | None = _arg(None, MEDIA, Several(text),
        "The only hosts that media may be fetched from. Private addresses must be listed.")

    device: str = _arg("auto", DEVICES, _device,
        "`auto`, `cpu`, `cuda` or `cuda:<index>`.")
    backend: Literal["auto", "native", "torch"] = _arg(
        "auto", DEVICES, Choice(("auto", "native", "torch")),
        "What runs the model. `auto` is the native kernels on a CPU and torch on CUDA.")
    num_threads: int | None = _arg(None, DEVICES, Count(1, 4096),
        "Compute threads for each rank on a CPU. Unset follows CPU affinity and quota.")
    tensor_parallel_size: int = _arg(1, DEVICES, Count(1, 4096),
        "How many ranks to split the model over. Sharded state brings its own default.", "-tp")
    enable_expert_parallel: bool = _arg(False, DEVICES, boolean,
        "Give each rank whole experts of a mixture, rather than a part of every one.", "-ep")
    distributed_executor_backend: Literal["mp", "ray"] | None = _arg(
        None, DEVICES, Choice(("mp", "ray"), {"uni": "mp"}),
        "Where ranks run: `mp` for local processes, `ray` for a Ray cluster.")
    distributed_timeout_seconds: float | None = _arg(None, DEVICES, Number(exclusive=True),
        "How long a rank may stay silent, or hold up a step, before it counts as stuck. Unset "
        "allows 60 s of silence and 300 s without progress.")
    enforce_eager: bool = _arg(False, DEVICES, boolean,
        "Use neither CUDA graphs nor compilation.")
    compilation_config: CompilationConfig | None = _arg(  # noqa: RUF009
        None, DEVICES, parse_compilation_config,
        "A `CompilationConfig`, a dict of its fields, or its mode as a number.", "-cc")
    cudagraph_capture_sizes: tuple[int, ...] | None = _arg(None, DEVICES, Several(Count()),
        "Short for this field of compilation_config: the batch sizes that get a CUDA graph.")
    max_cudagraph_capture_size: int | None = _arg(None, DEVICES, Count(0),
        "Short for this field of compilation_config: the largest batch that gets a CUDA graph.")
    optimization_level: int | None = _arg(None, DEVICES, Count(0, 3),
        "0 turns off compilation and graphs, unless compilation_config asks for them.", "-O")

    max_queued_requests: int | None = _arg(None, SERVING, Count(),
        "How many requests the server holds, running ones included, before it answers 429.")
    max_queued_bytes: int | None = _arg(None, SERVING, Size(minimum=1 << 20),
        "How much memory those requests may hold before the server answers 429. The largest body "
        "is a quarter of it.")
    disable_log_stats: bool | None = _arg(None, SERVING, boolean,
        "Do not log throughput every ten seconds. Unset logs it only in the server.")
    # fmt: on

    def __init__(self, model: str | os.PathLike[str], **arguments: Any) -> None:
        """A folder of sharded state gives the default for `tensor_parallel_size`."""
        given = _known(arguments) | {"model": model}
        if given.get("tensor_parallel_size") is None:
            given["tensor_parallel_size"] = saved_rank_count(model)
        for field in dataclasses.fields(self):
            value = given.get(field.name)
            if value is None and field.default is not dataclasses.MISSING:
                value = field.default
            else:
                try:
                    value = ARGUMENTS[field.name].kind(value)
                except ConfigError:
                    raise
                except ValueError as error:
                    raise ConfigError(kinds.explain(field.name, value, error)) from None
            setattr(self, field.name, value)
        self._fold_compilation_shorthands()
        self._fold_speculation_shorthands()
        self._check_combinations()
        parse_limits(self.limit_mm_per_prompt)
        parse_cache_bytes(self.mm_processor_cache_gb)

    @classmethod
    def create(cls, **arguments: Any) -> EngineArgs:
        return cls(**arguments)

    @staticmethod
    def add_cli_args(parser: _Parser) -> _Parser:
        from snugllm.config.flags import add_flags

        add_flags(parser, for_script=True)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> EngineArgs:
        from snugllm.config.flags import SCRIPT_FLAGS

        return cls(**{name: getattr(args, name) for name in SCRIPT_FLAGS if hasattr(args, name)})

    def replace(self, **changes: Any) -> EngineArgs:
        return EngineArgs(**vars(self) | changes)

    def _fold_compilation_shorthands(self) -> None:
        """Moves them into `compilation_config`, which is all that the engine reads."""
        given = self.compilation_config or CompilationConfig()
        folded: dict[str, Any] = {}
        for name in ("cudagraph_capture_sizes", "max_cudagraph_capture_size"):
            if getattr(self, name) is not None:
                if getattr(given, name) is not None:
                    raise ConfigError(f"{name} is also set in compilation_config. Give it once.")
                folded[name] = getattr(self, name)
                setattr(self, name, None)
        if self.optimization_level == 0:
            folded |= {name: 0 for name in ("mode", "cudagraph_mode") if not getattr(given, name)}
        if folded:
            self.compilation_config = dataclasses.replace(given, **folded)

    @property
    def speculation(self) -> Speculation | None:
        return parse_speculation(self.speculative_config)

    def _fold_speculation_shorthands(self) -> None:
        for name, key in SHORTHANDS.items():
            if (value := getattr(self, name)) is not None:
                config = self.speculative_config or {}
                if config.get(key, value) != value:
                    raise ConfigError(f"{name} contradicts speculative_config. Keep one.")
                object.__setattr__(self, "speculative_config", {**config, key: value})
                object.__setattr__(self, name, None)

    def _check_combinations(self) -> None:
        has_ranks = self.tensor_parallel_size > 1 or self.distributed_executor_backend == "ray"
        if (speculation := self.speculation) and speculation.method != "ngram" and has_ranks:
            raise ConfigError(
                f"The speculative method {speculation.method} needs a single local rank. Use the "
                "method 'ngram', or leave out tensor_parallel_size and Ray."
            )
        if not self.model.strip():
            raise ConfigError("model is empty. Give a Hugging Face repository id or a folder.")
        if self.backend == "native" and self.device.startswith("cuda"):
            raise ConfigError("backend='native' runs only on a CPU. Leave backend unset for CUDA.")
        is_elsewhere = self.backend == "torch" or self.device.startswith("cuda")
        if self.weight_paging == "all" and (is_elsewhere or self.tensor_parallel_size > 1):
            raise ConfigError(
                "weight_paging='all' needs one rank on the native CPU backend. On a GPU, use "
                "cpu_offload_gb."
            )
        tokens, sequences = self.max_num_batched_tokens, self.max_num_seqs
        if tokens and sequences and tokens < sequences:
            raise ConfigError(
                f"max_num_batched_tokens ({tokens}) is below max_num_seqs ({sequences}), and each "
                "running sequence needs a token a step. Raise the first or lower the second."
            )
        if tokens and not self.enable_chunked_prefill and tokens < (self.max_model_len or 0):
            raise ConfigError(
                f"Without chunked prefill, max_num_batched_tokens ({tokens}) must be at least "
                f"max_model_len ({self.max_model_len}). Raise it, or enable chunked prefill."
            )


ARGUMENTS: Mapping[str, Argument] = {
    field.name: field.metadata["argument"] for field in dataclasses.fields(EngineArgs)
}


def _known(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The engine's own arguments. One of vLLM's that we lack may be given only if it is idle."""
    for name, value in arguments.items():
        if name in UNSUPPORTED:
            if message := refusal(name, value):
                raise UnknownArgumentError(message)
        elif name in HARMLESS:
            note_harmless(name)
        elif name not in ARGUMENTS:
            hint = did_you_mean(name, ARGUMENTS) or " docs/engine-arguments.md lists them all."
            raise UnknownArgumentError(f"Unknown engine argument {name!r}.{hint}")
    return {name: value for name, value in arguments.items() if name in ARGUMENTS}
