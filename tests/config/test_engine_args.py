import pickle
import runpy
from pathlib import Path

import numpy as np
import pytest

from snugllm.config import CompilationMode, CUDAGraphMode, EngineArgs
from snugllm.config.sizes import format_size, parse_count, parse_size
from snugllm.errors import ConfigError

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize(
    ("typed", "num_bytes"),
    [
        ("1500MB", 1_500_000_000),
        ("1500 mb", 1_500_000_000),
        ("2g", 2 * 10**9),
        ("2G", 2 << 30),
        ("2Gi", 2 << 30),
        ("2gib", 2 << 30),
        (" 1.5 GiB ", 3 << 29),
        ("1.5\u00a0GiB", 3 << 29),
        (".5GiB", 1 << 29),
        ("450MiB", 450 << 20),
        ("1_000_000", 10**6),
        ("2e9", 2 * 10**9),
        ("4096 bytes", 4096),
        (1.5e9, 1_500_000_000),
        (np.int64(7), 7),
    ],
)
def test_sizes_as_people_type_them(typed, num_bytes):
    assert parse_size(typed) == num_bytes


@pytest.mark.parametrize("typed", ["", "GiB", "1,5GiB", "2 gigs", "1.2.3G", True, float("nan"), []])
def test_unclear_sizes_are_refused(typed):
    with pytest.raises(ValueError, match="size such as"):
        parse_size(typed)


def test_counts_follow_vllm():
    assert [parse_count(each) for each in ("32k", "32K", "25.6k", "1m", 8.0)] == [
        *(32000, 32768, 25600, 10**6, 8)
    ]
    for typed in ("1.5", "2kb", 2.5):
        with pytest.raises(ValueError, match="whole number"):
            parse_count(typed)


def test_sizes_print_with_three_digits():
    sizes = (12, 3 << 29, 257 << 20, 15 << 10)
    assert [*map(format_size, sizes)] == ["12 B", "1.50 GiB", "257 MiB", "15.0 KiB"]


def test_values_take_their_normal_form_and_keep_it():
    args = EngineArgs.create(
        model=Path("folder"),
        dtype="half",
        kv_cache_dtype="int8_per_token_head",
        memory_budget="2Gi",
        max_model_len="auto",
        allowed_media_domains="example.com",
        enable_prefix_caching=None,
        compilation_config=3,
    )
    assert (args.model, args.dtype, args.kv_cache_dtype) == ("folder", "float16", "int8")
    assert (args.memory_budget, args.max_model_len) == (2 << 30, -1)
    assert args.allowed_media_domains == ("example.com",)
    assert args.enable_prefix_caching is True
    assert args.compilation_config.mode is CompilationMode.VLLM_COMPILE
    assert args.replace() == args == pickle.loads(pickle.dumps(args))


@pytest.mark.parametrize("kind", [TypeError, ValueError])
def test_an_unknown_name_gets_a_suggestion(kind):
    with pytest.raises(kind, match=r"'max_model_length'.*Did you mean 'max_model_len'"):
        EngineArgs.create(model="m", max_model_length=5)


def test_a_feature_that_we_lack_is_accepted_only_when_off():
    assert EngineArgs.create(model="m", enable_lora=False, pipeline_parallel_size=1).model == "m"
    with pytest.raises(ConfigError, match=r"pipeline_parallel_size.*tensor_parallel_size"):
        EngineArgs.create(model="m", pipeline_parallel_size=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_num_seqs": 0}, "max_num_seqs.*at least 1"),
        ({"max_num_seqs": True}, "max_num_seqs.*whole number"),
        ({"max_model_len": -2}, "max_model_len.*or -1"),
        ({"max_model_len": 10**5000}, "max_model_len.*at most"),
        ({"gpu_memory_utilization": 90}, "gpu_memory_utilization.*at most 1"),
        ({"memory_budget": 4}, "memory_budget.*counts bytes"),
        ({"memory_budget": "-1GiB"}, "memory_budget.*positive"),
        ({"dtype": "bfloat"}, "Did you mean 'bfloat16'"),
        ({"quantization": "bitsandbytes"}, "bitsandbytes.*int8, int6, int5, int4"),
        ({"device": "tpu"}, "device.*cuda"),
        ({"enforce_eager": "no"}, "enforce_eager.*True or False"),
        ({"hf_overrides": lambda config: config}, "hf_overrides.*dict"),
        ({"limit_mm_per_prompt": {"images": 2}}, "Did you mean 'image'"),
        ({"max_num_seqs": 8, "max_num_batched_tokens": 4}, "below max_num_seqs"),
        ({"backend": "native", "device": "cuda"}, "only on a CPU"),
        ({"model": " "}, "model is empty"),
        ({"model": None}, "model.*string"),
    ],
)
def test_bad_values_name_the_argument(arguments, message):
    with pytest.raises(ConfigError, match=message):
        EngineArgs.create(**{"model": "m", **arguments})


def test_shorthands_move_into_compilation_config():
    args = EngineArgs(model="m", cudagraph_capture_sizes=[4, 1], compilation_config={"mode": 0})
    assert args.replace(seed=1).compilation_config.cudagraph_capture_sizes == [1, 4]
    off = EngineArgs(model="m", optimization_level=0).compilation_config
    assert (off.mode, off.cudagraph_mode) == (CompilationMode.NONE, CUDAGraphMode.NONE)
    with pytest.raises(ConfigError, match="Give it once"):
        args.replace(cudagraph_capture_sizes=[2])


def test_the_token_is_never_shown():
    assert "secret" not in repr(EngineArgs(model="m", hf_token="secret"))


def test_the_table_in_the_docs_is_current():
    page = runpy.run_path(str(DOCS / "engine_arguments.py"))["page"]()
    written = (DOCS / "engine-arguments.md").read_text(encoding="utf-8")
    assert written == page, "Run: python docs/engine_arguments.py"
