"""Asks a model about media, and watches what that costs."""

import collections

from snugllm import SamplingParams
from snugllm.media.loading import Loading

EXACT = SamplingParams(temperature=0, max_tokens=3, logprobs=0, ignore_eos=True)
PLACEHOLDERS = {
    "qwen2_5_vl": "<|vision_start|><|image_pad|><|vision_end|>",
    "qwen3_vl": "<|vision_start|><|image_pad|><|vision_end|>",
    "gemma3": "<start_of_image>",
    "internvl": "<image>",
    "smolvlm": "<image>",
    "fuyu": "",
}


def prompt(family, *images, text="What is it?", **fields):
    return {
        "prompt": f"See\n{PLACEHOLDERS[family] * len(images)}{text}",
        "multi_modal_data": {"image": list(images)},
        **fields,
    }


def generate(llm, prompts, params=EXACT):
    return llm.generate(prompts, params, use_tqdm=False)


def chat(llm, *parts, params=EXACT):
    return llm.chat([{"role": "user", "content": list(parts)}], params, use_tqdm=False)[0]


def answer(output):
    """Tokens alone would hide most changes, so this has their exact probability too."""
    completion = output.outputs[0]
    assert completion.finish_reason != "error", completion.stop_reason
    return list(completion.token_ids), completion.cumulative_logprob


def answers(llm, prompts):
    return [answer(each) for each in generate(llm, prompts)]


def cache_counts(llm):
    values = {metric.name: metric.value for metric in llm.get_metrics()}
    return values["vllm:mm_cache_hits"], values["vllm:mm_cache_queries"]


def count_work(llm, monkeypatch):
    """Counts items preprocessed and slices encoded from now on."""
    counts = collections.Counter()

    def counted(kind, name, label):
        method = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda *args: (counts.update([label]), method(*args))[1])

    counted(Loading, "_fill", "decoded")
    counted(type(llm._engine.media._processor), "encoder_inputs", "encoded")
    return counts
