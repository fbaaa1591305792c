"""Agent frameworks, each on its default route: plain, streamed, and through a tool."""

import asyncio
from contextlib import closing

import agents
import anthropic
import openai
import pydantic_ai
import pytest
from pydantic_ai.models import infer_model
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from tests.server.scripts import TEMPLATE, answering, call, prompts_of
from tests.server.servers import HELLO, MODEL, ThreadServer

# Neither may report to anyone.
agents.set_tracing_disabled(True)
pydantic_ai.Agent.instrument_all(False)


def weather(city: str) -> str:
    """The weather in a city."""
    return f"Rain in {city}"


def connect(server, library, kind, path=""):
    http = library.DefaultAsyncHttpxClient(trust_env=False, verify=False)
    return kind(base_url=server.url + path, api_key="secret", max_retries=0, http_client=http)


async def openai_agents(server, tools, streamed):
    async with connect(server, openai, openai.AsyncOpenAI, "/v1") as client:
        config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=client))
        tools = [agents.function_tool(each) for each in tools]
        agent = agents.Agent("helper", instructions="Be brief.", model=MODEL, tools=tools)
        if not streamed:
            return (await agents.Runner.run(agent, "Hi", run_config=config)).final_output
        run = agents.Runner.run_streamed(agent, "Hi", run_config=config)
        events = [e.data async for e in run.stream_events() if e.type == "raw_response_event"]
        text = "".join(e.delta for e in events if e.type == "response.output_text.delta")
        assert text == run.final_output
        return text


async def pydantic_agent(name, provider, tools, streamed):
    model = infer_model(f"{name}:{MODEL}", lambda _: provider)
    agent = pydantic_ai.Agent(model, instructions="Be brief.", tools=tools)
    if not streamed:
        return (await agent.run("Hi")).output
    async with agent.run_stream("Hi") as run:
        return "".join([each async for each in run.stream_text(delta=True)])


async def pydantic_ai_openai(server, *options):
    async with connect(server, openai, openai.AsyncOpenAI, "/v1") as client:
        return await pydantic_agent("openai", OpenAIProvider(openai_client=client), *options)


async def pydantic_ai_anthropic(server, *options):
    async with connect(server, anthropic, anthropic.AsyncAnthropic) as client:
        provider = AnthropicProvider(anthropic_client=client)
        return await pydantic_agent("anthropic", provider, *options)


@pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("tools", [[], [weather]], ids=["plain", "tool"])
@pytest.mark.parametrize("run", [openai_agents, pydantic_ai_openai, pydantic_ai_anthropic])
def test_an_agent_runs(agent_server, caplog, run, tools, streamed):
    calls = [call("weather", city="Oslo")] * len(tools)
    with answering(agent_server, *calls, "Take a coat 🙂"), prompts_of(agent_server) as prompts:
        assert asyncio.run(run(agent_server, tools, streamed)) == "Take a coat 🙂"
    assert "system:Be brief.|user:Hi|" in prompts[0]
    assert ("tool:Rain in Oslo<-" in prompts[-1]) == bool(tools)
    assert "unknown field" not in caplog.text


def test_reasoning_is_its_own_block_in_both_protocols_and_can_be_sent_back(tiny):
    template = TEMPLATE + "{% if enable_thinking is false %}<think></think>{% endif %}"
    text, asked = "<think>\nHm.\n</think>\n\nYes", {"model": MODEL, "extra_body": {"seed": 0}}
    server = ThreadServer(tiny("llama"), {"reasoning_parser": "qwen3"}, chat_template=template)
    with closing(server), server.anthropic() as client, prompts_of(server) as prompts:
        with answering(server, text, text):
            with server.openai.responses.stream(input=HELLO, **asked) as stream:
                kinds = [event.type for event in stream]
                response = stream.get_final_response()
            with client.messages.stream(messages=HELLO, max_tokens=99, **asked) as stream:
                message = stream.get_final_message()
        answer = {"role": "assistant", "content": message.content}
        off = {"max_tokens": 1, "thinking": {"type": "disabled"}}
        client.messages.create(messages=[*HELLO, answer, *HELLO], **off, **asked)
        off = {"max_output_tokens": 1, "reasoning": {"effort": "none"}}
        server.openai.responses.create(
            input=HELLO, previous_response_id=response.id, **off, **asked
        )
    assert "response.reasoning_text.delta" in kinds
    assert (response.output[0].content[0].text, response.output_text) == ("Hm.", "Yes")
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens
    assert (message.content[0].thinking, message.content[1].text) == ("Hm.", "Yes")
    assert prompts[2:] == ["user:Hello|assistant:(Hm.)Yes|user:Hello|assistant:<think></think>"] * 2
