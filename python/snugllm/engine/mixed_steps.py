"""How much of a prompt a CPU server reads in a step, while other streams wait for their tokens."""

from snugllm.memory.memory_plan import MemoryPlan

_SPARSE_TOKENS = 64
# With this many rows for each thread, a dense model's step is already bound by arithmetic.
_DENSE_TOKENS_A_THREAD = 8
# What a thread computes in the time that a quick disk takes to read one token's weights.
_DISK_TOKENS_A_THREAD = 32


def mixed_prefill_tokens(plan: MemoryPlan) -> int:
    """About as many as the step's own reading hides. A whole chunk would freeze the streams."""
    threads = max(2, plan.num_threads)
    if paging := plan.backend_settings().paging:
        # Even a short chunk reads most of what is on disk.
        tokens_of_weights = paging.swept_bytes / plan.active_weights_bytes
        return max(_SPARSE_TOKENS, int(_DISK_TOKENS_A_THREAD * threads * tokens_of_weights))
    if plan.active_weights_bytes < plan.weights_bytes:
        return _SPARSE_TOKENS
    return min(_SPARSE_TOKENS, _DENSE_TOKENS_A_THREAD * threads)
