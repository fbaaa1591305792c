"""What scripts written for vLLM use beside `generate`: its parser, `LLMEngine` and beam search."""

import gc
import importlib
import itertools
import shutil
import subprocess
import sys
import weakref

import pytest

from snugllm import (
    LLM,
    BeamSearchParams,
    EngineArgs,
    FlexibleArgumentParser,
    LLMEngine,
    SamplingParams,
    vllm_paths,
)
from snugllm.errors import ConfigError, RequestError
from snugllm.sampling_params import RequestOutputKind
from tests.media.samples import noise

SMALL = {"device": "cpu", "num_threads": 1, "max_model_len": 256}
LONG = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny("llama"), **SMALL) as own:
        yield own


@pytest.mark.parametrize("path", vllm_paths._SOURCES)
def test_each_of_vllms_module_paths_imports(path):
    assert vars(importlib.import_module(f"snugllm.{path}")).keys() - vars(type(sys)("empty")).keys()


def test_other_paths_do_not_and_the_server_starts_by_its_old_one():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("snugllm.v1.core")
    command = [sys.executable, "-m", "snugllm.entrypoints.openai.api_server", "--port", "-1"]
    done = subprocess.run([*command, "--model", "m"], capture_output=True, text=True)
    assert (done.returncode, "--port must be" in done.stderr) == (2, True)


def test_a_script_takes_the_engines_flags_beside_its_own(capsys):
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(description="A script."))
    parser.set_defaults(model="org/m")
    parser.add_argument("--top-k", "-k", type=int)
    parser.add_argument("--own_flag")
    words = "--top_k 3 --own_flag x --max_model_len 2K --swap-space 4 --hf-overrides.a=1"
    options = parser.parse_args(words.split())
    assert (options.top_k, options.own_flag, options.max_model_len, options.seed) == (
        3,
        "x",
        2048,
        0,
    )
    expected = EngineArgs("org/m", max_model_len=2048, hf_overrides={"a": 1}, swap_space=4)
    assert EngineArgs.from_cli_args(options) == expected
    assert parser.parse_known_args(["-k5", "--other_flag"])[1] == ["--other_flag"]
    with pytest.raises(SystemExit):
        parser.parse_args(["--pipeline-parallel-size", "2"])
    assert "tensor_parallel_size" in capsys.readouterr().err


def test_arguments_that_a_script_assigns_are_checked(tiny):
    args = EngineArgs(model=tiny("llama"), **SMALL)
    args.max_model_len = "0.1k"
    with LLM.from_engine_args(args) as own:
        assert own.llm_engine.model_config.max_model_len == 100
    args.max_model_len = "many"
    with pytest.raises(ConfigError, match="max_model_len"):
        LLMEngine.from_engine_args(args)


def test_sharded_state_is_saved_as_vllms_script_does_it(tiny, llm, tmp_path):
    llm.llm_engine.engine_core.save_sharded_state(path=tmp_path, pattern=None, max_size=5 << 30)
    shutil.copytree(
        tiny("llama"), tmp_path, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True
    )
    with LLM(tmp_path, load_format="sharded_state", **SMALL) as own:
        found, expected = (each.generate("a", SamplingParams(**LONG))[0] for each in (own, llm))
    assert found.outputs == expected.outputs


def test_the_llm_engine_does_not_keep_its_llm_alive(tiny):
    own = LLM(tiny("llama"), **SMALL)
    assert own.llm_engine.step() == []
    gc.disable()
    try:
        reference, own = weakref.ref(own), None
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("kind", RequestOutputKind)
def test_steps_add_up_to_what_generate_gives(llm, kind):
    engine, params = llm.llm_engine, SamplingParams(output_kind=kind, **LONG)
    waiting, seen = ["one", "two", "three"], {}
    while waiting or engine.has_unfinished_requests():
        if waiting:
            engine.add_request(waiting[-1], waiting.pop(), params)
        for output in engine.step():
            seen.setdefault(output.request_id, []).append(output.outputs[0].token_ids)
    for prompt, steps in seen.items():
        expected = llm.generate(prompt, SamplingParams(**LONG))[0].outputs[0].token_ids
        assert (
            steps
            == {
                "CUMULATIVE": list(itertools.accumulate([each] for each in expected)),
                "DELTA": [[each] for each in expected],
                "FINAL_ONLY": [expected],
            }[kind.name]
        )
    assert len(seen) == 3


def test_an_aborted_id_can_be_used_again_at_once(llm):
    engine = llm.llm_engine
    engine.add_request("a", "one", SamplingParams(**LONG))
    with pytest.raises(RequestError, match="in use"):
        engine.add_request("a", "one", SamplingParams())
    engine.step()
    engine.abort_request(["a", "unknown"])
    assert engine.get_num_unfinished_requests() == 0
    engine.add_request("a", "two", SamplingParams(temperature=0, max_tokens=1))
    (output,) = engine.step()
    assert (output.finished, output.outputs) == (
        True,
        llm.generate("two", SamplingParams(temperature=0, max_tokens=1))[0].outputs,
    )


def test_beams_are_those_of_transformers(tiny):
    import torch
    import transformers

    oracle = transformers.AutoModelForCausalLM.from_pretrained(tiny("llama"), dtype=torch.float32)
    prompts, width = [[5, 6, 7], [40] * 20], 4
    with LLM(tiny("llama"), dtype="float32", **SMALL) as own:
        found = own.beam_search(prompts, BeamSearchParams(width, 6, ignore_eos=True))
    for prompt, output in zip(prompts, found, strict=True):
        options = {"num_beams": width, "num_return_sequences": width, "max_new_tokens": 6}
        expected = oracle.generate(
            torch.tensor([prompt]), do_sample=False, eos_token_id=[-1], pad_token_id=0, **options
        )
        assert [each.tokens for each in output.sequences] == expected.tolist()


def test_a_beam_ends_with_the_text_and_is_ranked_by_its_length(llm, monkeypatch):
    (free,) = llm.beam_search("Once", BeamSearchParams(3, 8))
    end = free.sequences[0].tokens[-7]
    monkeypatch.setattr(llm._engine.preparer, "eos_token_ids", [end])
    (short,) = llm.beam_search("Once", BeamSearchParams(3, 8, length_penalty=0))
    (long,) = llm.beam_search("Once", BeamSearchParams(3, 8, length_penalty=10))
    assert (short.sequences[0].tokens[-1], short.sequences[0].finish_reason) == (end, "stop")
    assert len(long.sequences[0].logprobs) == 8 > len(short.sequences[0].logprobs)
    assert short.sequences[0].text.startswith("Once")
    with pytest.raises(RequestError, match="max_logprobs"):
        llm.beam_search("Once", BeamSearchParams(11, 8))


def test_one_beam_over_an_image_is_the_greedy_answer(tiny):
    text = "<|vision_start|><|image_pad|><|vision_end|>What?"
    prompt = {"prompt": text, "multi_modal_data": {"image": noise(0, 112, 84)}}
    with LLM(tiny("qwen2_5_vl"), **SMALL) as own:
        (greedy,) = own.generate(prompt, SamplingParams(logprobs=0, **LONG))[0].outputs
        (beam,) = own.beam_search(prompt, BeamSearchParams(1, 12, ignore_eos=True))[0].sequences
    assert (beam.tokens[-12:], beam.cum_logprob) == (greedy.token_ids, greedy.cumulative_logprob)
