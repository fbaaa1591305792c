import snugllm
from snugllm import LLM, SamplingParams
from snugllm.cli import main

SMALL = {"max_model_len": 400, "max_num_seqs": 3, "max_num_batched_tokens": 320, "device": "cpu"}
PROMPTS = [list(range(5, 305)), [7, 8, 9], list(range(400, 100, -7))]


def answers(llm, prompts=PROMPTS):
    """Each prompt's tokens with their logprobs, which are equal only if every bit is."""
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=2)
    results = llm.generate([{"prompt_token_ids": each} for each in prompts], params, use_tqdm=False)
    return [
        [
            (token, each.logprob)
            for step in result.outputs[0].logprobs
            for token, each in step.items()
        ]
        for result in results
    ]


def started(model, **arguments):
    return LLM(str(model), **{**SMALL, "enable_prefix_caching": False, **arguments})


def packed(model, folder, *flags):
    assert main(["pack", str(model), "--output", str(folder), *flags]) == 0
    return folder


def answers_from(model, **arguments):
    with started(model, **arguments) as llm:
        return answers(llm)


def budget(model, share, **arguments):
    """So far from the least that runs, towards the least that holds every weight."""
    least = snugllm.plan(str(model), **SMALL, **arguments).start_bytes
    whole = snugllm.plan(str(model), **SMALL, **{**arguments, "weight_paging": "none"}).start_bytes
    assert least < whole
    return least + int(share * (whole - least))


def counters(llm):
    return {each.name.removeprefix("snugllm:"): each.value for each in llm.get_metrics()}
