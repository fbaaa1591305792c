"""Writes random weights for a config.json, so that a model's shape can be timed without it.

    python benches/random_weights.py tests/checkpoints/full_size/Qwen3.5-0.8B target/Qwen3.5-0.8B

The checkpoint borrows SmolLM2's tokenizer, which llama.cpp's converter knows.
"""

import argparse
import math
import shutil
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file

from snugllm.config import EngineArgs, load_model_config
from snugllm.graph.ops import Norm
from snugllm.models import build_model

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# A prime, so that no two rows of a matrix start at the same place in the noise.
NOISE_LENGTH = 1_000_003


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("shape", type=Path, help="A folder with a config.json.")
    parser.add_argument("out", type=Path)
    options = parser.parse_args()
    model = build_model(load_model_config(EngineArgs(model=str(options.shape))))
    gains = {op.weight.name for op in model.decoder.ops if isinstance(op, Norm)}
    random, tensors = np.random.default_rng(0), {}
    for spec in model.weights.values():
        shape = spec.stored_shape
        noise = random.standard_normal(min(NOISE_LENGTH, math.prod(shape)), np.float32)
        if spec.name in gains:
            noise = noise / 20 + 1 - spec.offset
        noise /= math.sqrt(math.prod(shape[1:]))
        tensors[spec.tensor] = np.resize(noise.astype(np.float16), shape)
    options.out.mkdir(parents=True, exist_ok=True)
    save_file(tensors, options.out / "model.safetensors", {"format": "pt"})
    shutil.copy(options.shape / "config.json", options.out)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(TOKENIZER, name), options.out / name)


if __name__ == "__main__":
    main()
