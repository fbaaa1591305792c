"""Shrinks the two caches that live in RAM: the KV cache on a CPU, and preprocessed media."""

import os

from demo import ask, model_argument, picture

from snugllm import LLM

os.environ["VLLM_CPU_KVCACHE_SPACE"] = "0.25"
llm = LLM(model=model_argument("Qwen/Qwen2.5-VL-3B-Instruct"), mm_processor_cache_gb=0.05)
output = ask(llm, "What is this?", picture(448, 336))
