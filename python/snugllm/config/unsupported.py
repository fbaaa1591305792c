"""vLLM's engine arguments that snugllm lacks."""

UNSUPPORTED: dict[str, tuple[tuple[object, ...], str]] = {
    "swap_space": ((0,), "Preempted requests are recomputed, never swapped. Remove it."),
    "pipeline_parallel_size": ((1,), "Split the model with tensor_parallel_size."),
    "data_parallel_size": ((1,), "Start one engine for each replica."),
    "kv_transfer_config": ((), "The KV cache stays within one engine. Remove it."),
    "task": (("auto", "generate"), "Choose with runner and convert."),
    "logits_processors": ((), "Use logit_bias, allowed_token_ids or structured_outputs."),
    "logprobs_mode": (("raw_logprobs",), "Logprobs always come from the raw logits."),
    "enable_prompt_embeds": ((False,), "Give prompts as text or token ids."),
    "enable_mm_embeds": ((False,), "Give the media themselves."),
    "skip_mm_profiling": ((False,), "Shrink the plan with limit_mm_per_prompt."),
    "mm_processor_cache_type": (("lru",), "There is one LRU cache for each engine. Remove it."),
    "disable_mm_preprocessor_cache": ((False,), "Set mm_processor_cache_gb=0."),
    "disable_sliding_window": ((False,), "Limit the context with max_model_len."),
    "disable_custom_all_reduce": ((False,), "It chooses among vLLM's own kernels. Remove it."),
    "async_scheduling": ((), "Steps overlap wherever that pays. Remove it."),
    "served_model_name": ((), "It is an option of `snugllm serve` and `run-batch` only."),
    "rope_scaling": ((), "Give it inside hf_overrides."),
    "rope_theta": ((), "Give it inside hf_overrides."),
    "model_loader_extra_config": (({},), "Sharded state describes its own files. Remove it."),
    "quantization_config": ((), "Choose a method with quantization."),
    "model_impl": (("auto", "vllm"), "Models always run on snugllm's own implementation."),
    "config_format": (("auto", "hf"), "Use a checkpoint that has a config.json."),
    "max_seq_len_to_capture": ((), "Set cudagraph_capture_sizes in compilation_config."),
}
"""By name: the values that leave the feature off and so are accepted, and the way forward."""


def refusal(name: str, value: object) -> str | None:
    """Why this value of an unsupported argument is refused. None if it changes nothing."""
    off, reason = UNSUPPORTED[name]
    if value is None or value in off:
        return None
    return f"snugllm does not support {name}={value!r}. {reason}"
