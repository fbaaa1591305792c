"""SmolLM3-3B's real weights: against transformers, and reasoning through the server."""

import json
from contextlib import closing

import pytest

from tests.models.oracle import (
    assert_agrees,
    engine,
    greedy,
    largest_error,
    reference_logprobs,
    reference_model,
)
from tests.server.servers import ThreadServer

SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
WEATHER = {
    "name": "get_weather",
    "description": "The weather in a city now",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
}


@pytest.mark.usefixtures("most_of_the_memory")
def test_smollm3_in_float32():
    """Each side takes 12 GiB, so they run in turn."""
    with engine(SMOLLM3) as llm:
        output = greedy(llm, "The capital of France is", max_tokens=8, prompt_logprobs=5)
    assert output.outputs[0].text.startswith(" Paris")
    expected = reference_logprobs(reference_model(SMOLLM3), output)
    print(f"The largest difference is {largest_error(output, expected):.6f}.")
    assert_agrees(output, expected)


@pytest.mark.usefixtures("most_of_the_memory")
def test_smollm3_reasons_and_calls_a_tool_through_the_server():
    messages = [
        {"role": "system", "content": "Think briefly."},
        {"role": "user", "content": "What is the weather in Oslo?"},
    ]
    fields = {"tools": [{"type": "function", "function": WEATHER}], "max_tokens": 400}
    with closing(ThreadServer(SMOLLM3, quantization="int8", max_model_len=1024)) as server:
        chunks = [each.choices[0] for each in server.chat(messages, stream=True, **fields)]
        reasoning = "".join(getattr(each.delta, "reasoning", None) or "" for each in chunks)
        calls = [call for each in chunks for call in each.delta.tool_calls or ()]
        function = {
            "name": calls[0].function.name,
            "arguments": "".join(call.function.arguments for call in calls),
        }
        messages += [
            {
                "role": "assistant",
                "tool_calls": [{"id": calls[0].id, "type": "function", "function": function}],
            },
            {"role": "tool", "tool_call_id": calls[0].id, "content": '{"celsius": -17}'},
        ]
        (answer,) = server.chat(messages, reasoning_effort="none", timeout=300, **fields).choices
    print(reasoning, function, answer.message.content, sep="\n")
    assert "Oslo" in reasoning and "think>" not in reasoning
    assert (function["name"], chunks[-1].finish_reason) == ("get_weather", "tool_calls")
    assert json.loads(function["arguments"]) == {"city": "Oslo"}
    assert "17" in answer.message.content and not getattr(answer.message, "reasoning", None)
