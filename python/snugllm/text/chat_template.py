"""Turns a conversation into a prompt, with the checkpoint's template or the user's."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from snugllm.config import ModelFiles
from snugllm.config.text_files import read_text
from snugllm.errors import ConfigError, RequestError
from snugllm.text import rewording
from snugllm.text.control_tokens import Change, change_text, render_guarded, sparing, unguarded
from snugllm.text.messages import REASONING_KEYS, check_messages, normal_message
from snugllm.text.messages import Message as Message
from snugllm.text.replies import call_formats, reasoning
from snugllm.text.replies.call_formats import CallFormat
from snugllm.text.rewording import Chat, Normal
from snugllm.text.unicode import well_formed

if TYPE_CHECKING:
    from snugllm.text.dialect import Dialect

_RESERVED = ("messages", "tools", "add_generation_prompt")
# As in `<|end|>`. DeepSeek's bars are full-width.
_BARRED = re.compile("<[|\uff5c].+>")
# The marks that a reply's text may hold. Harmony's also begin and end turns, so they are left out.
_REPLY_MARKS = frozenset(
    {mark for form in call_formats.CALL_FORMATS.values() for mark in form.openers + form.closers}
    | {mark for form in reasoning.MARKED for mark in (form.opener, form.closer)}
)


class ChatTemplate:
    """A model's templates by name: `default`, and in some checkpoints `tool_use`."""

    def __init__(
        self,
        templates: Mapping[str, str],
        special_tokens: Mapping[str, str],
        added_tokens: Mapping[str, bool] | None = None,
    ) -> None:
        """`added_tokens` says of each whether it is special. Without it, messages may spell any."""
        self._templates = templates
        self._special_tokens = special_tokens
        self._guards = added_tokens is not None
        added = {
            text: special for text, special in (added_tokens or {}).items() if text[1:].strip()
        }
        special = {text for text in added if added[text] and not text.isalnum()}
        self._control = frozenset(special.union(filter(_BARRED.fullmatch, added)))
        self._tags = [text for text in added if text[0] in "<[" and text not in self._control]
        self._reply_marks = [m for m in _REPLY_MARKS if not any(text in m for text in special)]

    def source(self, with_tools: bool = False) -> str | None:
        return (with_tools and self._templates.get("tool_use")) or self._templates.get("default")

    def dialect(self, source: str | None, with_tools: bool) -> Dialect:
        """That of `source` if it is given, and otherwise of the model's template."""
        from snugllm.text.dialect import dialect_of

        source = source or self.source(with_tools)
        if source is None:
            raise RequestError(
                "This model has no chat template. Use its instruction-tuned version, send a plain "
                "prompt, or give a template with chat_template.",
                "messages",
            )
        return dialect_of(source)

    def takes_parts(self, dialect: Dialect, content_format: str) -> bool:
        """Whether a message's content should be a list of parts rather than a string."""
        if content_format not in ("auto", "string", "openai"):
            raise RequestError(
                f"chat_template_content_format must be auto, string or openai, "
                f"not {content_format!r}.",
                "chat_template_content_format",
            )
        return dialect.takes_parts if content_format == "auto" else content_format == "openai"

    def describes_tools(self, dialect: Dialect) -> bool:
        return dialect.source == self._templates.get("tool_use") or dialect.describes_tools

    def control_tokens(self, dialect: Dialect | None) -> frozenset[str]:
        """What messages may not spell: special tokens, and added ones that mark a chat's parts."""
        marks = (*_REPLY_MARKS, *rewording.RESULT_MARKS)
        tags = [tag for tag in self._tags if tag in marks or (dialect and tag in dialect.sample)]
        return self._control.union(tags) if tags else self._control

    def render(
        self,
        messages: Sequence[Message],
        *,
        source: str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        content_format: str = "auto",
        variables: Mapping[str, Any] | None = None,
        calls: CallFormat | None = None,
        placeholders: Collection[str] = (),
    ) -> str:
        """The prompt, with a guard wherever supplied text spells a control token or a placeholder.

        `source` is a template's text, never a path: it may come from a remote client. `calls` is
        the format to teach and write where the template does not.
        """
        check_messages(messages)
        supplied = dict(variables or {})
        _check_options(add_generation_prompt, continue_final_message, supplied)
        dialect = self.dialect(source, bool(tools))
        as_parts = self.takes_parts(dialect, content_format)
        form = calls or call_formats.call_format(None, dialect.source) or call_formats.HERMES
        normal = [normal_message(message) for message in messages]
        given = Chat(normal, tools or (), supplied.pop("documents", None), form)
        fixed = {**self._special_tokens, "add_generation_prompt": add_generation_prompt}
        steps = dialect.adaptations(given, as_parts, not tools or self.describes_tools(dialect))

        def write(change: Change) -> str:
            in_reply = sparing(self._reply_marks, change)
            changed = [_changed(message, change, in_reply) for message in normal]
            tools, documents, values = change_text((given.tools, given.documents, supplied), change)
            chat = rewording.apply(steps, Chat(changed, tools, documents, form))
            return dialect.run(chat, fixed | values, as_parts, continue_final_message)

        steps += dialect.remedies(rewording.apply(steps, given), fixed | supplied, as_parts)
        if not self._guards:
            return well_formed(write(str))
        try:
            text = render_guarded(write, self.control_tokens(dialect).union(placeholders))
        except RequestError as error:
            raise RequestError(unguarded(str(error)), error.param) from None
        return well_formed(text)

    def describe(self) -> dict[str, Any] | None:
        """What a renderer elsewhere needs for plain chats. None if there is no template."""
        if (source := self.source()) is None:
            return None
        dialect = self.dialect(source, with_tools=False)
        return {
            "template": source,
            "takes_parts": dialect.takes_parts,
            "variables": dict(self._special_tokens),
            "control_tokens": sorted(self.control_tokens(dialect)),
            "reply_marks": sorted(self._reply_marks),
        }

    def render_plain(self, text: str) -> str:
        """For a model that has no template, and takes a conversation's text as it is."""
        return render_guarded(lambda change: change(text), self.control_tokens(None))


def find_templates(files: ModelFiles, tokenizer_config: Mapping[str, Any]) -> dict[str, str]:
    """The checkpoint's templates, each from the newest of the places that may hold it."""
    if path := files.path("chat_template.jinja"):
        templates = {"default": read_text(path)}
    else:
        found = (files.json("chat_template.json") or tokenizer_config).get("chat_template")
        if isinstance(found, list):
            found = {each["name"]: each["template"] for each in found}
        templates = {"default": found} if isinstance(found, str) else dict(found or {})
    for name in ("tool_use",) if "default" in templates else ("default", "tool_use"):
        if path := files.path(f"additional_chat_templates/{name}.jinja"):
            templates[name] = read_text(path)
    return templates


def read_template(text_or_path: str | os.PathLike[str]) -> str:
    """A template that a local user gave, either as text or as the path of a file."""
    given = os.fspath(text_or_path)
    if "{{" in given or "{%" in given:
        return given
    try:
        text = read_text(Path(given).expanduser())
    except ConfigError:
        raise
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"chat_template {given[:200]!r} is neither a Jinja template nor a file that can be "
            f"read ({getattr(error, 'strerror', error)}). Check the path."
        ) from None
    try:
        return str(json.loads(text)["chat_template"])
    except (ValueError, TypeError, KeyError):
        return text


def _check_options(generates: bool, continues: bool, variables: Mapping[str, Any]) -> None:
    if generates and continues:
        raise RequestError(
            "continue_final_message needs add_generation_prompt=False, since one continues "
            "the last message and the other starts a new one.",
            "continue_final_message",
        )
    if clash := [name for name in _RESERVED if name in variables]:
        raise RequestError(
            f"Give {clash[0]} as an argument of its own, not in chat_template_kwargs.",
            "chat_template_kwargs",
        )


def _changed(message: Normal, change: Change, in_reply: Change) -> Normal:
    written = ("content", *REASONING_KEYS) if message["role"] == "assistant" else ()
    return {
        change_text(key, change): change_text(value, in_reply if key in written else change)
        for key, value in message.items()
    }
