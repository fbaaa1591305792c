"""Makes a tiny random model say what a test needs, and shows the prompt that it was given."""

import contextlib
import json
from dataclasses import replace
from unittest import mock

from snugllm import SamplingParams

WEATHER = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}},
    "required": ["city"],
}
# It shows every field of a message, so that a test sees what reached the template.
TEMPLATE = (
    "{% for tool in tools or () %}[<tool_call> {{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}:"
    "{% if m.reasoning %}({{ m.reasoning }}){% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or () %}"
    "{{ call.id }}={{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    "{% if m.tool_call_id %}<-{{ m.tool_call_id }}{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def saying(text):
    """Fields of a request that allow only this answer."""
    return {"structured_outputs": {"choice": [text]}}


@contextlib.contextmanager
def prompts_of(server):
    """The list fills with the text of each prompt that runs, its turns parted by `|`."""
    engine, seen = server.service.async_engine, []

    def submit(requests, submit=engine.submit):
        for each in requests:
            seen.append(each.prompt.replace("<|im_start|>", "").replace("<|im_end|>", "|"))
        return submit(requests)

    with mock.patch.object(engine, "submit", submit):
        yield seen


@contextlib.contextmanager
def answering(server, *texts):
    """The next requests get these answers in turn, through the real engine and parsers."""
    preparer, left = server.service.engine.preparer, list(texts)

    def prepare(prompt, decoding, *options, prepare=preparer.prepare):
        grammar = preparer.decoding(SamplingParams(**saying(left.pop(0)))).grammar
        return prepare(prompt, replace(decoding, grammar=grammar), *options)

    with mock.patch.object(preparer, "prepare", prepare):
        yield
    assert not left


def named_events(text):
    events = []
    for frame in filter(None, text.split("\n\n")):
        name, data = frame.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events
