import pytest

from snugllm.config.compilation import (
    CompilationConfig,
    CompilationMode,
    CUDAGraphMode,
    parse_compilation_config,
    resolve_compilation,
)
from snugllm.errors import ConfigError


def resolve(value=None, *, eager=False, device="cuda", seqs=256, tokens=8192):
    return resolve_compilation(
        value, enforce_eager=eager, device=device, max_num_seqs=seqs, max_num_batched_tokens=tokens
    )


@pytest.mark.parametrize(
    "value",
    [3, "3", "vllm_compile", {"mode": 3}, {"mode": "VLLM_COMPILE"}, CompilationConfig(mode=3)],
)
def test_every_spelling_of_a_mode(value):
    assert parse_compilation_config(value).mode is CompilationMode.VLLM_COMPILE


@pytest.mark.parametrize(
    ("value", "seqs", "sizes"),
    [
        (None, 1, [1]),
        (None, 2, [1, 2]),
        (None, 20, [1, 2, 4, 8, 16, 20]),
        ({"max_cudagraph_capture_size": 10}, 256, [1, 2, 4, 8, 10]),
        ({"max_cudagraph_capture_size": 0}, 256, []),
        ({"cudagraph_capture_sizes": [16, 1, 4, 4]}, 256, [1, 4, 16]),
        ({"cudagraph_capture_sizes": [1, 2, 4, 8, 16]}, 6, [1, 2, 4, 6]),
        ({"cudagraph_mode": "none"}, 256, []),
    ],
)
def test_capture_sizes(value, seqs, sizes):
    config = resolve(value, seqs=seqs)
    assert config.cudagraph_capture_sizes == sizes
    assert config.max_cudagraph_capture_size == max(sizes, default=0)
    assert resolve(config, seqs=seqs) == config


@pytest.mark.parametrize(
    ("value", "mode"),
    [
        (None, "FULL_AND_PIECEWISE"),
        ({"cudagraph_mode": "FULL_DECODE_ONLY"}, "FULL_DECODE_ONLY"),
        ({"cudagraph_capture_sizes": [1, 2]}, "FULL_DECODE_ONLY"),
        ({"max_cudagraph_capture_size": 8}, "FULL_DECODE_ONLY"),
        ({"cudagraph_capture_sizes": [1], "cudagraph_mode": "PIECEWISE"}, "FULL_AND_PIECEWISE"),
    ],
)
def test_whoever_limits_the_sizes_gets_other_graphs_only_by_asking(value, mode):
    assert resolve(value).cudagraph_mode is CUDAGraphMode[mode]


def test_default_sizes_stop_at_512():
    assert resolve(seqs=1024).cudagraph_capture_sizes[-3:] == [480, 496, 512]


def test_enforce_eager_turns_off_graphs_and_compilation():
    config = resolve({"mode": 3, "cudagraph_capture_sizes": [1, 2]}, eager=True)
    assert config == CompilationConfig(CompilationMode.NONE, CUDAGraphMode.NONE, [], 0)


def test_a_cpu_has_no_graphs_and_compiles_only_when_asked():
    assert resolve().mode is CompilationMode.VLLM_COMPILE
    assert resolve(device="cpu").mode is CompilationMode.NONE
    asked = resolve({"mode": 3, "cudagraph_capture_sizes": [1]}, device="cpu")
    assert (asked.mode, asked.cudagraph_capture_sizes) == (CompilationMode.VLLM_COMPILE, [])


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (4, "mode must be one of"),
        (True, "must be a CompilationConfig"),
        ([1, 2], "must be a CompilationConfig"),
        ({"level": 3}, "Did you mean 'mode'"),
        ({"cudagraph_capture_size": [1]}, "Did you mean 'cudagraph_capture_sizes'"),
        ({"splitting_ops": []}, "does not support 'splitting_ops'"),
        ({"cudagraph_mode": "half"}, "cudagraph_mode must be one of"),
        ({"cudagraph_capture_sizes": []}, "enforce_eager=True"),
        ({"cudagraph_capture_sizes": [1, 0]}, "above 0"),
        ({"cudagraph_capture_sizes": [1.5]}, "whole numbers"),
        ({"cudagraph_capture_sizes": "124"}, "must be a list"),
        ({"max_cudagraph_capture_size": -1}, "0 or more"),
        ({"cudagraph_capture_sizes": [2], "max_cudagraph_capture_size": 8}, "only one of the two"),
    ],
)
def test_bad_values_are_explained(value, message):
    with pytest.raises(ConfigError, match=message):
        parse_compilation_config(value)
