"""Runs one media workload in a process of its own, and prints its memory as JSON."""

import json
import sys

from benches.memory_workloads import status_bytes
from snugllm import LLM
from tests.media.tree import TreePeak


def main(model, arguments, placeholder, modality, batches):
    resident, cached = [], []
    with LLM(model, **arguments) as llm, TreePeak() as tree:
        params = llm.get_default_sampling_params()
        params.max_tokens = 1
        for paths in batches:
            prompts = [
                {"prompt": placeholder, "multi_modal_data": {modality: path}} for path in paths
            ]
            for output in llm.generate(prompts, params, use_tqdm=False):
                assert output.outputs[0].finish_reason != "error", output.outputs[0].stop_reason
            resident.append(status_bytes("VmRSS"))
            cached.append(llm.memory_usage()["mm_processor_cache_bytes"])
    peak, planned = max(tree.peak_bytes, status_bytes("VmHWM")), llm.memory_plan.peak_bytes
    print(json.dumps({"peak": peak, "planned": planned, "resident": resident, "cached": cached}))


if __name__ == "__main__":
    main(**json.load(sys.stdin))
