"""SmolLM3-3B against transformers. Each takes 12 GiB in float32, so they run in turn."""

from tests.models.oracle import (
    assert_agrees,
    engine,
    greedy,
    largest_error,
    reference_logprobs,
    reference_model,
)

SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"


def test_smollm3_in_float32():
    with engine(SMOLLM3) as llm:
        output = greedy(llm, "The capital of France is", max_tokens=8, prompt_logprobs=5)
    assert output.outputs[0].text.startswith(" Paris")
    expected = reference_logprobs(reference_model(SMOLLM3), output)
    print(f"The largest difference is {largest_error(output, expected):.6f}.")
    assert_agrees(output, expected)
