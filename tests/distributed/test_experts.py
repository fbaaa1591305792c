"""Mixtures of experts over several ranks, with each expert cut or with whole ones dealt out."""

import pytest

import snugllm
from snugllm.errors import ConfigError
from tests.distributed.scoring import assert_close, engine, scores, scores_from


@pytest.mark.parametrize("dealt", [False, True], ids=["cut", "dealt"])
@pytest.mark.parametrize(
    ("family", "backend"), [("gpt_oss", "native"), ("mixtral", "native"), ("gpt_oss", "torch")]
)
def test_ranks_agree_with_one_and_with_their_saved_state(
    pooled, tiny, tmp_path, family, backend, dealt
):
    arguments = {"dtype": "float32", "backend": backend}
    with engine(tiny(family), 2, enable_expert_parallel=dealt, **arguments) as llm:
        found = scores(llm)
        held = [name for name in llm.memory_plan.model(1).weights if ".experts." in name]
        assert any(".experts.0." in name for name in held) != dealt
        llm.save_sharded_state(tmp_path / "state")
    assert_close(found, scores_from(tiny(family), **arguments))
    assert scores_from(tmp_path / "state", 2, **arguments) == found
    if not dealt:
        with pytest.raises(ConfigError, match="saved with enable_expert_parallel=False"):
            snugllm.plan(str(tmp_path / "state"), enable_expert_parallel=True)


@pytest.mark.parametrize(
    ("family", "message"),
    [("llama", "has no experts"), ("mixtral", "only 3. Use tensor_parallel_size=3 or less")],
)
def test_experts_that_cannot_be_dealt_out_are_refused(tiny, family, message):
    folder = str(tiny(family, num_local_experts=3))
    with pytest.raises(ConfigError, match=message):
        snugllm.plan(folder, device="cpu", tensor_parallel_size=4, enable_expert_parallel=True)
