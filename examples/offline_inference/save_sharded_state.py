"""Saves a model already split over ranks, so that each rank later reads only its own files.

    python save_sharded_state.py --model HuggingFaceTB/SmolLM2-1.7B-Instruct \\
        --tensor-parallel-size 2 --quantization int4 --output smollm2-tp2

Then load it with `LLM("smollm2-tp2")`. This is `snugllm shard` under the name of vLLM's script: it
takes every engine flag, streams the weights in one process, and needs no GPU. From an engine that
is already running, call `llm.save_sharded_state(folder)`.
"""

import sys

from snugllm.cli import main

if __name__ == "__main__":
    sys.exit(main(["shard", *sys.argv[1:]]))
