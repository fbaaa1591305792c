"""Structured outputs: llguidance says which tokens may come next."""

from __future__ import annotations

import json
import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from snugllm.errors import RequestError
from snugllm.sampling_params import StructuredOutputsParams

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer
    from llguidance._lib import JsonCompileOptions

    from snugllm.text.tokenizer import Tokenizer

_FIELD = "structured_outputs"
# About 18 MiB, a fifth of llguidance's own limit. A string under maxLength takes four a character.
_MAX_LEXER_STATES = 50_000
_MAX_GRAMMAR_SYMBOLS = 50_000
# Tokens that a JSON string allows wholesale. Each such class costs another trie, and this one
# gives all the speed of llguidance's several.
_SLICES = [r'[^"\\\x00-\x1F\x7F]{1,30}']
# Room for any usual indentation, but not for the endless blank lines that small models write.
JSON_WHITESPACE: JsonCompileOptions = {"whitespace_pattern": r" |\n[ \t]{0,32}"}


class Grammar:
    """One sequence's position in a compiled constraint."""

    def __init__(self, matcher: LLMatcher, vocab_size: int) -> None:
        self._matcher = matcher
        self._vocab_size = vocab_size

    def fork(self) -> Grammar:
        return Grammar(self._matcher.deep_copy(), self._vocab_size)

    def mask(self) -> NDArray[np.uint32]:
        """Bit `t % 32` of word `t // 32` is set if token `t` may come next."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint32, -(-self._vocab_size // 32))
        # A failed matcher allows only the EOS, which would pass for a proper end. Any other token
        # leads to `error`.
        return ~bits if self._matcher.is_error() else bits

    def accept(self, token_id: int) -> None:
        self._matcher.consume_token(token_id)

    @property
    def finished(self) -> bool:
        """Whether the output is complete and nothing may follow it."""
        return self._matcher.is_stopped()

    @property
    def error(self) -> str | None:
        if not self._matcher.is_error():
            return None
        return f"The output constraint could not be followed: {_reason(self._matcher)} Simplify it."


class GrammarCompiler:
    """Compiles constraints for one vocabulary, from any thread. It costs nothing until used."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Iterable[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_token_ids = [each for each in eos_token_ids if each < vocab_size]
        self._trie: LLTokenizer | None = None
        self._lock = threading.Lock()

    def compile(self, constraint: StructuredOutputsParams) -> Grammar:
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(
            max_lexer_states=_MAX_LEXER_STATES,
            max_grammar_size=_MAX_GRAMMAR_SYMBOLS,
            verbose_errors=False,
        )
        try:
            source = _source(constraint)
        except (ValueError, TypeError, RecursionError) as error:
            raise RequestError(f"The output constraint is not valid: {error}", _FIELD) from None
        matcher = LLMatcher(self._token_trie(), source, log_level=0, limits=limits)
        # The first mask is the dearest, and shows a constraint that no text can satisfy.
        matcher.compute_bitmask()
        if matcher.is_error():
            raise RequestError(f"The output constraint cannot be used: {_reason(matcher)}", _FIELD)
        return Grammar(matcher, self._vocab_size)

    def _token_trie(self) -> LLTokenizer:
        from llguidance import LLTokenizer, TokenizerWrapper

        if not self._eos_token_ids:
            raise RequestError(
                "Structured outputs need an end-of-sequence token, and this model names none. "
                "Set eos_token_id through hf_overrides.",
                _FIELD,
            )
        with self._lock:
            if self._trie is None:
                vocabulary = _Vocabulary(self._tokenizer, self._vocab_size, self._eos_token_ids)
                self._trie = LLTokenizer(
                    TokenizerWrapper(vocabulary), eos_token=self._eos_token_ids, slices=_SLICES
                )
                vocabulary.tokens.clear()
            return self._trie


class _Vocabulary:
    """The engine's tokenizer in the form that llguidance reads, which saves loading a second."""

    def __init__(self, tokenizer: Tokenizer, size: int, eos_token_ids: list[int]) -> None:
        known = min(size, len(tokenizer))
        special = {each for each in (*tokenizer.special_ids, *eos_token_ids) if each < size}
        self.tokens = [tokenizer.token_bytes(each) for each in range(known)]
        self.tokens += [b""] * (size - known)
        for each in special:
            # llguidance keeps a token that begins with 0xFF out of all text.
            self.tokens[each] = b"\xff" + self.tokens[each]
        self.special_token_ids = sorted(special)
        self.eos_token_id = eos_token_ids[0]
        self.bos_token_id = None
        self._tokenizer = tokenizer
        self._special = special
        self._by_byte = {data[0]: each for each, data in enumerate(self.tokens) if len(data) == 1}

    def __call__(self, text: str) -> list[int]:
        """The usual tokens for a text that the grammar leaves no choice about.

        They must spell exactly that text, which `encode` does not if it adds a leading space,
        normalises, or takes the text for a special token.
        """
        wanted = text.encode()
        for context in ("", "\n"):
            token_ids = self._tokenizer.encode(context + text, add_special_tokens=False)
            start, spelt = len(token_ids), b""
            while start and len(spelt) < len(wanted):
                start -= 1
                spelt = self._tokenizer.token_bytes(token_ids[start]) + spelt
            if spelt == wanted and self._special.isdisjoint(token_ids[start:]):
                return token_ids[start:]
        return [self._by_byte[byte] for byte in wanted if byte in self._by_byte]


def _source(constraint: StructuredOutputsParams) -> str:
    """The constraint in llguidance's own notation."""
    from llguidance import LLMatcher, grammar_from

    if constraint.regex is not None:
        return LLMatcher.grammar_from_regex(constraint.regex)
    if constraint.grammar is not None:
        return grammar_from("grammar", constraint.grammar)
    if (choices := constraint.choice) is not None:
        if isinstance(choices, str) or not choices or not all(isinstance(c, str) for c in choices):
            raise ValueError("choice must be a list of one or more strings.")
        quoted = (json.dumps(choice, ensure_ascii=False) for choice in choices)
        return LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {' | '.join(quoted)}")
    schema = {"type": "object"} if constraint.json is None else constraint.json
    if isinstance(schema, str):
        schema = json.loads(schema)
    if not isinstance(schema, dict):
        raise ValueError("a JSON schema must be an object.")
    options = JSON_WHITESPACE
    if constraint.disable_any_whitespace:
        options = {"whitespace_flexible": False}
    elif constraint.whitespace_pattern is not None:
        options = {"whitespace_pattern": constraint.whitespace_pattern}
    return LLMatcher.grammar_from_json_schema(schema, overrides=options)


def _reason(matcher: LLMatcher) -> str:
    return (
        " ".join(matcher.get_error().replace("<non-verbose/>", "").split())[:400].rstrip(".") + "."
    )
