"""vLLM's arguments that ask for something that snugllm lacks."""

_BY_TENSORS = "Split the model with tensor_parallel_size."
_REPLICAS = "Start one engine for each replica."
_SEVERAL_MACHINES = "Span machines with distributed_executor_backend='ray'."
_ONE_CACHE = "The KV cache stays within one engine. Remove it."
_NOT_BUILT = "That is not built. Remove it."

_Entry = tuple[tuple[object, ...], str]


def _all(names: str, off: tuple[object, ...], cure: str) -> dict[str, _Entry]:
    return dict.fromkeys(names.split(), (off, cure))


UNSUPPORTED: dict[str, _Entry] = {
    "pipeline_parallel_size": ((1,), _BY_TENSORS),
    "data_parallel_size": ((1,), _REPLICAS),
    "kv_transfer_config": ((), _ONE_CACHE),
    "task": (("auto", "generate"), "Choose with runner and convert."),
    "logits_processors": ((), "Use logit_bias, allowed_token_ids or structured_outputs."),
    "logprobs_mode": (("raw_logprobs",), "Logprobs always come from the raw logits."),
    "enable_prompt_embeds": ((False,), "Give prompts as text or token ids."),
    "enable_mm_embeds": ((False,), "Give the media themselves."),
    "disable_mm_preprocessor_cache": ((False,), "Set mm_processor_cache_gb=0."),
    "disable_sliding_window": ((False,), "Limit the context with max_model_len."),
    "rope_scaling": ((), "Give it inside hf_overrides."),
    "rope_theta": ((), "Give it inside hf_overrides."),
    "model_loader_extra_config": (({},), "Sharded state describes its own files. Remove it."),
    "structured_outputs_config": (
        ({}, *({"backend": each} for each in ("auto", "guidance", "outlines", "xgrammar"))),
        "llguidance keeps every constraint. Set its options in each request.",
    ),
    "max_num_queued_reqs": ((), "It is max_queued_requests here."),
    "max_num_queued_tokens": ((), "Bound the queue with max_queued_bytes."),
    "device_ids": ((), "Choose GPUs with CUDA_VISIBLE_DEVICES."),
    "enable_ssl_refresh": ((False,), "Restart the server when its certificate changes."),
    "reasoning_parser": (("",), "It is an option of `snugllm serve` and `run-batch` only."),
    "reasoning_config": (
        ({"reasoning_start_str": "<think>", "reasoning_end_str": "</think>"},),
        "The marks follow the chat template, or --reasoning-parser.",
    ),
    "tool_strict_level": (("auto",), "Set strict on each tool."),
    "tool_server": ((), "Tools run in the client."),
    "nnodes": ((1,), _SEVERAL_MACHINES),
    "node_rank": ((0,), _SEVERAL_MACHINES),
    **_all("decode_context_parallel_size prefill_context_parallel_size", (1,), _BY_TENSORS),
    **_all(
        "data_parallel_size_local data_parallel_rank data_parallel_start_rank", (0, 1), _REPLICAS
    ),
    **_all("data_parallel_hybrid_lb data_parallel_external_lb headless", (False,), _REPLICAS),
    **_all(
        "kv_events_config ec_transfer_config kv_offloading_size kv_offloading_backend",
        (),
        _ONE_CACHE,
    ),
    **_all("cpu_offload_params offload_params offload_group_size", (), "Use cpu_offload_gb."),
    **_all("allowed_methods allowed_headers", (["*"],), "Pages are admitted by --allowed-origins."),
    **_all(
        "middleware scheduler_cls worker_cls worker_extension_cls io_processor_plugin "
        "tool_parser_plugin reasoning_parser_plugin model_class_overrides",
        ("", "auto"),
        "There are no plugins.",
    ),
    **_all(
        "watermark_config weight_transfer_config diffusion_config video_pruning_rate grpc_port "
        "kv_cache_dtype_skip_layers profiler_config "
        "otlp_traces_endpoint",
        (),
        _NOT_BUILT,
    ),
    **_all(
        "tokens_only mm_encoder_only enable_return_routed_experts enable_trace_replay "
        "enable_scale_out enable_fault_tolerance enable_per_request_metrics",
        (False,),
        _NOT_BUILT,
    ),
    "quantization_config": ((), "Choose a method with quantization."),
    "config_format": (("auto", "hf"), "Use a checkpoint that has a config.json."),
}
"""By name: the values that leave the feature off and so are accepted, and the way forward."""


def refusal(name: str, value: object) -> str | None:
    """Why this value of an unsupported argument is refused. None if it changes nothing."""
    off, reason = UNSUPPORTED[name]
    if value is None or value in off:
        return None
    return f"snugllm does not support {name}={value!r}. {reason}"
