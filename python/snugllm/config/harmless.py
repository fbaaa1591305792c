"""vLLM's arguments that cannot change an answer here. Each is accepted, with a line in the log."""

import logging
from typing import NamedTuple

from snugllm.logs import configure_logging

logger = logging.getLogger(__name__)

GROUPS = {
    "it tunes vLLM's own kernels": """
        disable_custom_all_reduce! disable_cascade_attn! enable_flashinfer_autotune! enable_dbo!
        use_fp64_gumbel! enable_cumem_allocator! enable_shm_tensor_arena! kv_sharing_fast_prefill!
        enable_eplb! fully_sharded_loras! specialize_active_lora! calculate_kv_scales!
        attention_backend attention_config kernel_config moe_backend linear_backend all2all_backend
        mamba_backend mamba_config gdn_prefill_backend mm_encoder_attn_backend mm_encoder_tp_mode
        ir_op_priority eplb_config expert_placement_strategy performance_mode model_impl
        max_seq_len_to_capture guided_decoding_backend additional_config
        kda_prefill_backend kda_decode_backend sparse_indexer_topk_backend mamba_ssu_algorithm
        ubatch_size dbo_decode_token_threshold dbo_prefill_token_threshold mm_processor_device""",
    "it tunes vLLM's own scheduler": """
        async_scheduling! disable_chunked_mm_input! disable_hybrid_kv_cache_manager!
        scheduler_reserve_full_isl! use_v2_block_manager! long_prefill_token_threshold
        max_num_partial_prefills max_long_partial_prefills num_scheduler_steps stream_interval
        prefix_caching_hash_algo mm_hasher_algorithm mamba_cache_mode mamba_block_size
        prefill_schedule_interval prefix_cache_retention_interval watermark""",
    "preempted requests are recomputed, never swapped": "swap_space preemption_mode",
    "an adapter outside `max_loras` waits on disk, not in memory": "max_cpu_loras",
    "the plan computes memory, and profiles nothing": "skip_mm_profiling!",
    "weights are always streamed from safetensors or GGUF": """
        use_tqdm_on_load! safetensors_load_strategy max_parallel_loading_workers
        pt_load_map_location code_revision ignore_patterns* safetensors_prefetch_num_threads
        safetensors_prefetch_block_size enable_ep_weight_filter!""",
    "one process serves, and places its own threads and ranks": """
        disable_frontend_multiprocessing! numa_bind! api_server_count renderer_num_workers
        mm_processor_cache_type mm_shm_cache_max_object_size_mb mm_tensor_ipc master_addr
        master_port data_parallel_address data_parallel_rpc_port data_parallel_backend
        numa_bind_nodes* numa_bind_cpus* mm_ipc_gpu_memory_gb""",
    "prompts and answers are never logged": """
        enable_log_requests! disable_log_requests! enable_log_outputs! enable_log_deltas!
        max_log_len""",
    "the log is set by SNUGLLM_LOGGING_LEVEL, and the metrics are fixed": """
        log_error_stack! aggregate_engine_logging! enable_logging_iteration_details!
        kv_cache_metrics! cudagraph_metrics! enable_mfu_metrics! log_level log_config_file
        kv_cache_metrics_sample show_hidden_metrics_for_version logging_config
        custom_histogram_buckets enable_mm_processor_stats! enable_layerwise_nvtx_tracing!""",
    "that is always on": """
        enable_server_load_tracking! enable_offline_docs! interleave_mm_strings!
        trust_request_mm_kwargs!""",
    "the key travels in a header, and no cookie is read": "allow_credentials!",
    "--h11-max-incomplete-event-size bounds a request's head": "h11_max_header_count",
    "it is an option of `snugllm serve` only": "served_model_name* shutdown_timeout",
}
"""By the reason. `!` marks a switch, and `*` a flag that takes several values."""


class Harmless(NamedTuple):
    reason: str
    is_switch: bool
    takes_several: bool


HARMLESS = {
    word.rstrip("!*"): Harmless(reason, word.endswith("!"), word.endswith("*"))
    for reason, words in GROUPS.items()
    for word in words.split()
}


def note_harmless(name: str) -> None:
    configure_logging()
    logger.info("%s has no effect here: %s.", name, HARMLESS[name].reason)
