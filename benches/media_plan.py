"""Runs full-size vision models with dummy weights on one image, and sets the peak beside the plan.

    python benches/media_plan.py

It needs 8 GiB of memory. The models borrow the tokenizers of the tests' tiny checkpoints.
"""

import sys
import tempfile
from pathlib import Path

from memory_workloads import generate, measure, serve_job, start

MODELS = {"Qwen2.5-VL-3B-Instruct": "qwen2_5_vl", "InternVL2-2B": "internvl"}
PLACEHOLDERS = {"qwen2_5_vl": "<|image_pad|>", "internvl": "<image>"}
SIDE = 448
ARGUMENTS = {
    "load_format": "dummy",
    "max_model_len": 320,
    "max_num_seqs": 1,
    "limit_mm_per_prompt": {"image": {"count": 1, "width": SIDE, "height": SIDE}, "video": 0},
    "mm_processor_cache_gb": 0,
}


def one_image(engine_args, placeholder):
    from PIL import Image

    llm = start(engine_args)
    image = Image.new("RGB", (SIDE, SIDE), "skyblue")
    prompt = {"prompt": f"{placeholder}What is this?", "multi_modal_data": {"image": image}}
    [output] = generate(llm, prompt, max_tokens=2)
    plan = llm.memory_plan
    return {
        "tokens": len(output.prompt_token_ids),
        "planned": plan.peak_bytes,
        "weights": plan.weights_bytes,
    }


def main():
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from tests.checkpoints import FULL_SIZE, write_checkpoint

    print("| Model | Prompt tokens | Weights, MiB | Planned peak, MiB | Measured peak, MiB |")
    print("|---|---|---|---|---|")
    for name, family in MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            found = measure(
                "one_image",
                FULL_SIZE / name,
                script=__file__,
                options={"placeholder": PLACEHOLDERS[family]},
                tokenizer=str(write_checkpoint(Path(folder), family)),
                **ARGUMENTS,
            )
        sizes = (f"{found[key] / 2**20:,.0f}" for key in ("weights", "planned", "peak_rss_bytes"))
        print(f"| {name} | {found['tokens']} | {' | '.join(sizes)} |", flush=True)


if __name__ == "__main__":
    serve_job({"one_image": one_image}) if len(sys.argv) > 1 else main()
