"""Data-parallel batch inference: Ray Data deals a file of prompts out to whole copies of a model.

    pip install ".[ray]"
    python ray_data_batch_inference.py --input prompts.txt --output answers --replicas 2

The input has one prompt a line. The output is a folder of JSON Lines files, in no fixed order. On
a cluster of several machines, both must be on storage that every node reaches.
"""

import argparse
import os

import ray

from snugllm import LLM, SamplingParams
from snugllm.distributed.ray_cluster import connected


class Replica:
    """Ray builds one of these in each actor, and calls it with one batch after another."""

    def __init__(self, model, max_tokens, **engine_args):
        self.llm = LLM(model, **engine_args)
        self.params = SamplingParams(temperature=0, max_tokens=max_tokens)

    def __call__(self, batch):
        prompts = [str(each) for each in batch["text"]]
        outputs = self.llm.generate(prompts, self.params, use_tqdm=False)
        return {"prompt": prompts, "completion": [each.outputs[0].text for each in outputs]}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--input", required=True)
    parser.add_argument("--output", required=True)
    parser.add_argument("--replicas", type=int, default=2)
    parser.add_argument("--threads", type=int, default=1, help="For each replica.")
    parser.add_argument("--gpu", action="store_true", help="Give each replica a GPU.")
    parser.add_argument("--memory-budget", help="For each replica, such as 2GiB.")
    parser.add_argument("--max-tokens", type=int, default=64)
    options = parser.parse_args()
    arguments = {
        "model": os.path.abspath(options.model) if os.path.isdir(options.model) else options.model,
        "max_tokens": options.max_tokens,
        "device": "cuda" if options.gpu else "cpu",
        "num_threads": options.threads,
        "memory_budget": options.memory_budget,
    }
    # As `ray.init()`, but a cluster that has to be started stays on loopback and reports nothing.
    # The extra CPU reads and writes the files.
    with connected(num_cpus=options.replicas * options.threads + 1):
        prompts = ray.data.read_text(options.input).repartition(options.replicas)
        answers = prompts.map_batches(
            Replica,
            fn_constructor_kwargs=arguments,
            compute=ray.data.ActorPoolStrategy(size=options.replicas),
            num_cpus=options.threads,
            num_gpus=int(options.gpu),
            batch_size=256,
        )
        answers.write_json(options.output)


if __name__ == "__main__":
    main()
