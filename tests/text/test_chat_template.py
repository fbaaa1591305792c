import json
import shutil

import pytest

from snugllm.errors import ConfigError, RequestError
from snugllm.text.chat_template import ChatTemplate, read_template

HELLO = [{"role": "user", "content": "Hello"}]
PLAIN = "{% for m in messages %}[{{ m.content | trim }}]{% endfor %}"
PARTS = "{% for m in messages %}{% for p in m['content'] %}({{ p.text }}){% endfor %}{% endfor %}"


def render(source, messages=HELLO, **options):
    return ChatTemplate({"default": source}, {"bos_token": "<s>"}).render(messages, **options)


def test_content_takes_the_form_that_the_template_reads():
    parts = [{"role": "user", "content": [{"type": "text", "text": "a"}, "b"]}]
    assert render(PLAIN, parts) == "[a\nb]"
    assert render(PARTS, parts) == "(a)(b)"
    assert render(PARTS) == "(Hello)"
    assert render("{{ messages[0].content[0].text }}", content_format="openai") == "Hello"


def test_the_dialect_of_transformers():
    source = (
        "{{ bos_token }}{% generation %}{{ tools | tojson }}{% endgeneration %}\n"
        "  {% for m in messages %}{% break %}{% endfor %}{{ strftime_now('%%') }}{{ mood }}"
    )
    text = render(source, tools=[{"b": "<é>", "a": 1}], variables={"mood": "!"})
    assert text == '<s>[{"b": "<é>", "a": 1}]%!'


def test_tool_call_arguments_become_objects_without_changing_the_input():
    call = {"type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    messages = [{"role": "assistant", "content": None, "tool_calls": [call]}]
    assert render("{{ messages[0].tool_calls[0].function.arguments }}", messages) == "{'x': 1}"
    assert call["function"]["arguments"] == '{"x": 1}'


@pytest.mark.parametrize(("source", "text"), [(PLAIN, "[Hello][Hel"), (PARTS, "(Hello)(Hel ")])
def test_continuing_the_last_message(source, text):
    messages = [*HELLO, {"role": "assistant", "content": "Hel "}]
    assert (
        render(source, messages, continue_final_message=True, add_generation_prompt=False) == text
    )
    with pytest.raises(RequestError, match="add_generation_prompt=False"):
        render(source, messages, continue_final_message=True)


def test_messages_stay_text():
    assert render(PLAIN, [{"role": "user", "content": "{{ 1 + 1 }}"}]) == "[{{ 1 + 1 }}]"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'other' %}", "no loader"),
        ("{{ 'a' * 10000000000 }}", "too many times"),
        ("{{ 9 ** 99999999 }}", "too large"),
        ("{% for i in range(1000) %}{{ 'a' * 1000000 }}{% endfor %}", "more than"),
        ("{{ raise_exception('Roles must alternate') }}", "refuses.*Roles must alternate"),
        ("\n{% for %}", "not valid Jinja on line 2"),
    ],
)
def test_templates_run_in_a_sandbox(source, message):
    with pytest.raises(RequestError, match=message):
        render(source)


@pytest.mark.parametrize(
    "messages",
    [
        [],
        "Hello",
        ["Hello"],
        [{"content": "Hello"}],
        [{"role": "user"}],
        [{"role": "user", "content": 5}],
        [{"role": "user", "content": [{"type": "text"}]}],
        [{"role": "assistant", "tool_calls": [{"function": {"arguments": "{"}}]}],
    ],
)
def test_malformed_conversations(messages):
    with pytest.raises(RequestError) as caught:
        render(PLAIN, messages)
    assert caught.value.param == "messages"


def test_where_a_checkpoint_keeps_its_template(tiny, tmp_path, open_tokenizer):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    (folder / "tokenizer_config.json").write_text("{}")
    with pytest.raises(RequestError, match="no chat template"):
        open_tokenizer(folder).template.render(HELLO)
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    assert open_tokenizer(folder).template.render(HELLO) == "plain"
    assert open_tokenizer(folder).template.render(HELLO, tools=[{}]) == "tools"
    (folder / "chat_template.json").write_text('{"chat_template": "json"}')
    assert open_tokenizer(folder).chat_template == "json"
    (folder / "chat_template.jinja").write_text("jinja")
    assert open_tokenizer(folder).chat_template == "jinja"
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("more")
    assert open_tokenizer(folder).template.render(HELLO) == "jinja"
    assert open_tokenizer(folder).template.render(HELLO, tools=[{}]) == "more"
    assert open_tokenizer(folder, chat_template=PLAIN).chat_template == PLAIN


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_file_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "chat.jinja").write_bytes("é\r\n{{ bos_token }}\r\n".encode(encoding))
    assert render(read_template(tmp_path / "chat.jinja")) == "é\n<s>"
    with pytest.raises(ConfigError, match="neither a Jinja template nor a file"):
        read_template(tmp_path / "absent.jinja")


def test_a_template_that_runs_long_is_stopped(monkeypatch):
    monkeypatch.setattr("snugllm.text.jinja._MAX_SECONDS", 0.05)
    pairs = (
        "{% for a in messages %}{% for b in messages if b.role == 'x' %}{% endfor %}{% endfor %}"
    )
    with pytest.raises(RequestError, match=r"limit of 0\.05 s"):
        render(pairs + PLAIN, HELLO * 5000)
    assert render(pairs + PLAIN) == "[Hello]"
