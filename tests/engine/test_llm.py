"""Prompts, outputs and refusals."""

import json
import shutil

import numpy as np
import pytest

from snugllm import LLM, SamplingParams, TextPrompt, TokensPrompt
from snugllm.errors import ConfigError, ModelError, RequestError

GREEDY = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
HELLO = [{"role": "user", "content": "Hello"}]


def test_every_form_of_prompt(llm):
    ids = llm.get_tokenizer().encode("the rain")
    forms = ["the rain", TextPrompt(prompt="the rain"), TokensPrompt(prompt_token_ids=ids), ids]
    forms.append({"prompt_token_ids": np.array(ids)})
    outputs = llm.generate(iter(forms), GREEDY) + [llm.generate(each, GREEDY)[0] for each in forms]
    assert [each.prompt for each in outputs[:4]] == ["the rain", "the rain", None, None]
    assert all(each.prompt_token_ids == ids and each.finished for each in outputs)
    assert all(each.outputs == outputs[0].outputs for each in outputs)
    assert llm.generate([], GREEDY) == []


def test_outputs_keep_their_order_past_the_window(start):
    llm = start(max_num_seqs=2)
    params = [SamplingParams(max_tokens=20 - i, n=1 + i % 7, ignore_eos=True) for i in range(20)]
    outputs = llm.generate([[3 + i] for i in range(20)], params)
    for i, output in enumerate(outputs):
        assert (output.request_id, output.prompt_token_ids) == (str(i), [3 + i])
        assert [len(each.token_ids) for each in output.outputs] == [20 - i] * (1 + i % 7)
        times = output.metrics
        assert times.queued_ts <= times.scheduled_ts <= times.first_token_ts <= times.last_token_ts


def test_lower_priorities_go_first(start):
    priorities = [5, 3, 9, 3, -1, 7, 0]
    outputs = start(max_num_seqs=1).generate(["a"] * 7, GREEDY, priority=priorities)
    by_start = sorted(range(7), key=lambda i: outputs[i].metrics.scheduled_ts)
    assert by_start == [4, 6, 1, 3, 0, 5, 2]
    with pytest.raises(RequestError, match="scheduling_policy"):
        start(scheduling_policy="fcfs").generate("a", priority=[1])


def test_generate_adds_special_tokens_and_chat_does_not(start, tiny, tmp_path):
    from tests.checkpoints.tokenizer import CHATML, CHATML_TOKENS, write_tokenizer

    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    write_tokenizer(folder, CHATML_TOKENS, first_token="<|endoftext|>", chat_template=CHATML)
    llm = start(folder)
    (chat,) = llm.chat(HELLO, GREEDY)
    assert chat.prompt == "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    assert llm.generate(chat.prompt, GREEDY)[0].prompt_token_ids == [0, *chat.prompt_token_ids]
    plain = llm.generate(chat.prompt, GREEDY, tokenization_kwargs={"add_special_tokens": False})
    assert plain[0].outputs == chat.outputs == llm.chat([HELLO, HELLO], GREEDY)[1].outputs


def test_chat_options(llm, tmp_path):
    (tmp_path / "chat.jinja").write_text("{{ tools[0].name }}{{ mood }}{{ messages[0].content }}")
    options = {"tools": [{"name": "f"}], "chat_template_kwargs": {"mood": "!"}}
    assert llm.chat(HELLO, chat_template=tmp_path / "chat.jinja", **options)[0].prompt == "f!Hello"
    (output,) = llm.chat(HELLO, add_generation_prompt=False, continue_final_message=True)
    assert output.prompt == "<|im_start|>user\nHello"


def test_truncation_keeps_the_end_and_only_when_asked(llm):
    text = "the rain in spain " * 100
    ids = llm.get_tokenizer().encode(text)
    for keep, kept in ((10, 10), (-1, 255)):
        for prompt in (text, ids):
            (output,) = llm.generate(prompt, tokenization_kwargs={"truncate_prompt_tokens": keep})
            assert output.prompt_token_ids == ids[-kept:]


def test_a_salt_partitions_the_prefix_cache(start, prompts, metric):
    llm = start()
    salted = [{**prompts[4], "cache_salt": salt} for salt in ("a", "b", "a")]
    assert [llm.generate(each, GREEDY)[0].num_cached_tokens for each in salted] == [0, 0, 96]
    assert (metric(llm, "prefix_cache_hits"), metric(llm, "generation_tokens")) == (96, 12)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "empty"),
        ({"prompt_token_ids": []}, "empty"),
        ([5] * 256, r"256 tokens.*max_model_len.*the model allows 2048"),
        ("word " * 10**6, "5,000,000 characters"),
        ([5, 512], "512 in prompt is outside the vocabulary"),
        ([-1], "-1 in prompt is outside"),
        ([5, 2**70], "outside the vocabulary"),
        ({"prompt_token_ids": [1.5]}, "list of integers"),
        ({"prompt_token_ids": [[1], [2, 3]]}, "list of integers"),
        ({"prompt_token_ids": "abc"}, "list of integers"),
        ({"promt": "a"}, "Did you mean 'prompt'"),
        ({"prompt": ["a"]}, "must be a string"),
        ({}, "needs 'prompt'"),
        (HELLO[0], r"chat\(\)"),
        (None, "not NoneType"),
        (b"bytes", "not bytes"),
        ({"prompt": "a", "multi_modal_data": {"image": b""}}, "image"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_refused_call_leaves_nothing_queued(llm, metric, prompt, message):
    before = metric(llm, "prompt_tokens")
    with pytest.raises(RequestError, match=f"Prompt 1: .*{message}"):
        llm.generate(["fine", prompt], GREEDY)
    assert metric(llm, "num_requests_waiting") == metric(llm, "num_requests_running") == 0
    assert metric(llm, "prompt_tokens") == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sampling_params": [GREEDY]}, "2 prompts but 1 entries in sampling_params"),
        ({"sampling_params": {"temperature": 0}}, "must be a SamplingParams"),
        ({"priority": [1]}, "2 prompts but 1 entries in priority"),
        ({"priority": [1, "high"]}, "priority must be"),
        ({"lora_request": object()}, "LoRA"),
        ({"tokenization_kwargs": {"padding": True}}, "no key 'padding'"),
    ],
)
def test_bad_arguments_of_a_call(llm, arguments, message):
    with pytest.raises(RequestError, match=message):
        llm.generate(["a", "b"], **arguments)


def test_without_a_tokenizer(start, llm):
    bare = start(skip_tokenizer_init=True)
    (output,) = bare.generate([5, 6], GREEDY)[0].outputs
    assert (output.text, output.token_ids) == (
        "",
        llm.generate([5, 6], GREEDY)[0].outputs[0].token_ids,
    )
    for call in (
        lambda: bare.generate("text"),
        lambda: bare.chat(HELLO),
        lambda: bare.generate([5], SamplingParams(stop="a")),
        bare.get_tokenizer,
    ):
        with pytest.raises(RequestError, match="skip_tokenizer_init"):
            call()


def test_the_longest_request_finishes_in_the_smallest_cache(start):
    llm = start(max_model_len=64, num_gpu_blocks_override=4)
    outputs = llm.generate(
        [[5], [6] * 63, [7] * 30], SamplingParams(n=3, max_tokens=None, ignore_eos=True)
    )
    for output in outputs:
        assert {len(output.prompt_token_ids) + len(c.token_ids) for c in output.outputs} == {64}


def test_a_context_too_long_for_the_cache_is_fitted_or_refused(start):
    claims = {"hf_overrides": {"max_position_embeddings": 10**7}, "kv_cache_memory_bytes": "64MiB"}
    length = start(max_model_len=None, **claims).memory_plan.max_model_len
    assert 10**5 < length < 10**7
    with pytest.raises(ConfigError, match="max_model_len"):
        start(max_model_len=10**7, **claims)


def test_bad_models(tiny, tmp_path):
    with pytest.raises(TypeError, match="Did you mean 'max_num_seqs'"):
        LLM(tiny("llama"), max_num_seq=1)
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    weights = (folder / "model.safetensors").read_bytes()
    (folder / "model.safetensors").write_bytes(weights[:-100])
    with pytest.raises(ModelError, match=r"model\.safetensors"):
        LLM(folder, device="cpu")
    (folder / "config.json").write_text(json.dumps({"architectures": ["MambaForCausalLM"]}))
    with pytest.raises(ModelError, match="MambaForCausalLM"):
        LLM(folder, device="cpu")
