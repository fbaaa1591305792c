"""The checkpoint's tokenizer, with the part of transformers' interface that scripts rely on."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from snugllm.config import EngineArgs, ModelConfig, ModelFiles
from snugllm.config.gguf.model import GgufFile
from snugllm.config.sharded import VOCABULARY
from snugllm.errors import ModelError
from snugllm.text.chat_template import ChatTemplate, find_templates, read_template
from snugllm.text.control_tokens import GUARD, unguarded
from snugllm.text.unicode import well_formed
from snugllm.text.vocabulary_files import load_other
from snugllm.text.windows import WINDOW_CHARS, encode_in_windows

if TYPE_CHECKING:
    import tokenizers

_SPECIAL_NAMES = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_LLAMA_CLASSES = ("LlamaTokenizer", "LlamaTokenizerFast")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# A long text is first measured in pieces, so that no more of it is encoded than can be used.
_PIECE_CHARS = 1 << 15
# The most tokens that cutting a text in two can add.
_CUT_TOKENS = 8
# Byte-level BPE writes each unprintable byte as a character from U+0100 on, in order.
_BYTES_BY_CHARACTER = dict(enumerate([*range(0x21), *range(0x7F, 0xA1), 0xAD], start=0x100))


class Tokenizer:
    """Safe to use from several threads."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        special_tokens: Mapping[str, str],
        templates: Mapping[str, str],
        trust_chat_control_tokens: bool = False,
    ) -> None:
        # The library's cache of words would grow by tens of MB that no plan counts.
        if resize_cache := getattr(backend.model, "_resize_cache", None):
            resize_cache(0)
        self.backend = backend
        self.bos_token = special_tokens.get("bos_token")
        self.eos_token = special_tokens.get("eos_token")
        self.pad_token = special_tokens.get("pad_token")
        self.bos_token_id = self.token_to_id(self.bos_token) if self.bos_token else None
        self.eos_token_id = self.token_to_id(self.eos_token) if self.eos_token else None
        self.pad_token_id = self.token_to_id(self.pad_token) if self.pad_token else None
        added = backend.get_added_tokens_decoder()
        self.added_ids = frozenset(added)
        named = (self.bos_token_id, self.eos_token_id, self.pad_token_id)
        self.special_ids = frozenset(
            [i for i, token in added.items() if token.special] + [i for i in named if i in added]
        )
        kinds = {token.content: i in self.special_ids for i, token in added.items()}
        self.template = ChatTemplate(
            templates, special_tokens, None if trust_chat_control_tokens else kinds
        )
        self.vocab_size: int = backend.get_vocab_size(with_added_tokens=False)
        self._size = max(self.vocab_size, max(added, default=-1) + 1)
        decoder = repr(backend.decoder)
        self._byte_level = "ByteLevel" in decoder
        self._byte_fallback = "ByteFallback" in decoder

    def __len__(self) -> int:
        return self._size

    def __call__(self, text: str | Sequence[str], add_special_tokens: bool = True) -> BatchEncoding:
        if isinstance(text, str):
            return BatchEncoding(input_ids=self.encode(text, add_special_tokens))
        return BatchEncoding(input_ids=[self.encode(each, add_special_tokens) for each in text])

    @property
    def chat_template(self) -> str | None:
        return self.template.source()

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """A text that begins with the start token does not get another."""
        text = well_formed(text)
        before, after = self._frame if add_special_tokens else ([], [])
        if len(text) <= WINDOW_CHARS:
            ids = self._encode_whole(text, add_special_tokens)
        else:
            ids = encode_in_windows(text, self._encode_whole, self._offsets)
            ids[:0] = before
            ids += after
        if before and ids[:2] == [before[0]] * 2:
            del ids[0]
        return ids

    def encode_within(self, text: str, limit: int, add_special_tokens: bool) -> list[int] | None:
        """Like `encode`, but gives None, cheaply, for a text that is clearly over `limit`."""
        if len(text) > _PIECE_CHARS and any(n > limit for _, n in self._suffix_sizes(text)):
            return None
        return self.encode(text, add_special_tokens)

    def encode_end(self, text: str, limit: int, add_special_tokens: bool) -> list[int]:
        """The last `limit` tokens."""
        start = next((i for i, n in self._suffix_sizes(text) if n > limit), 0)
        return self.encode(text[start:], add_special_tokens)[-limit:]

    def decode(self, token_ids: int | Iterable[int], skip_special_tokens: bool = False) -> str:
        ids = [int(i) for i in token_ids] if isinstance(token_ids, Iterable) else [token_ids]
        if skip_special_tokens:
            ids = [i for i in ids if i not in self.special_ids]
        return str(self.backend.decode(ids, skip_special_tokens=False))

    def batch_decode(
        self, sequences: Iterable[Iterable[int]], skip_special_tokens: bool = False
    ) -> list[str]:
        return [self.decode(each, skip_special_tokens) for each in sequences]

    def token_to_id(self, token: str) -> int | None:
        token_id: int | None = self.backend.token_to_id(token)
        return token_id

    def id_to_token(self, token_id: int) -> str | None:
        token: str | None = self.backend.id_to_token(token_id)
        return token

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        if isinstance(tokens, str):
            return self.token_to_id(tokens)
        return [self.token_to_id(each) for each in tokens]

    def convert_ids_to_tokens(self, token_ids: int | Iterable[int]) -> Any:
        if isinstance(token_ids, Iterable):
            return [self.id_to_token(each) for each in token_ids]
        return self.id_to_token(token_ids)

    def special_tokens_in(self, texts: Iterable[str]) -> dict[str, int]:
        ids = {i for text in texts for i in self.encode(text, add_special_tokens=False)}
        return {str(self.id_to_token(i)): i for i in sorted(ids & self.special_ids)}

    def guarded_json(self) -> str:
        """As a tokenizer.json, with the step that drops a chat's guards."""
        self._unguarding.decoder = self.backend.decoder
        return str(self._unguarding.to_str())

    def get_vocab(self) -> dict[str, int]:
        return dict(self.backend.get_vocab())

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds in the middle of a text, which may be part of a character."""
        token = self.id_to_token(token_id)
        if token is None:
            return b""
        if self._byte_level:
            if token_id not in self.added_ids:
                try:
                    return token.translate(_BYTES_BY_CHARACTER).encode("latin-1")
                except UnicodeEncodeError:
                    pass
            return token.encode()
        if self._byte_fallback and (match := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])
        # Decoders treat the first token differently, so decode this one after another.
        anchor, anchor_text = self._anchor
        return self.decode((anchor, token_id))[len(anchor_text) :].encode()

    def apply_chat_template(
        self,
        conversation: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        tokenize: bool = True,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        **variables: Any,
    ) -> Any:
        """The conversation's token ids, or with `tokenize=False` its text."""
        text = self.template.render(
            conversation,
            source=chat_template,
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            variables=variables,
        )
        return self.encode(text, add_special_tokens=False) if tokenize else unguarded(text)

    def _encode_whole(self, text: str, add_special_tokens: bool = False) -> list[int]:
        if GUARD in text:
            return self._encode_guarded(text, add_special_tokens)
        # Unlike `encode`, this releases the GIL and tracks no offsets.
        (encoding,) = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def _offsets(self, text: str) -> list[tuple[int, int]]:
        backend = self._unguarding if GUARD in text else self.backend
        return list(backend.encode_batch([text], add_special_tokens=False)[0].offsets)

    def _encode_guarded(self, text: str, add_special_tokens: bool) -> list[int]:
        (encoding,) = self._unguarding.encode_batch([text], add_special_tokens=add_special_tokens)
        ids = []
        for place, token_id in enumerate(encoding.ids):
            span = encoding.token_to_chars(place) if token_id in self.added_ids else None
            if span is None or GUARD not in text[span[0] : span[1]]:
                ids.append(token_id)
            else:
                # Some tokenizers reach the token even without looking for it: by a merge, say.
                letters = map(self.backend.model.tokenize, self.id_to_token(token_id) or "")
                ids += [piece.id for letter in letters for piece in letter]
        return ids

    @cached_property
    def _unguarding(self) -> tokenizers.Tokenizer:
        """Shares the backend's vocabulary, and drops guards once it has found the added tokens."""
        from tokenizers import Tokenizer, normalizers

        backend, twin = self.backend, Tokenizer(self.backend.model)
        steps = [normalizers.Replace(GUARD, ""), backend.normalizer]
        twin.normalizer = normalizers.Sequence([each for each in steps if each is not None])
        twin.pre_tokenizer, twin.post_processor = backend.pre_tokenizer, backend.post_processor
        twin.add_tokens([token for _, token in sorted(backend.get_added_tokens_decoder().items())])
        return twin

    @cached_property
    def _frame(self) -> tuple[list[int], list[int]]:
        """The tokens that the tokenizer puts before and after every text."""
        encoding = self.backend.encode("a")
        ids, added = encoding.ids, encoding.special_tokens_mask
        start = added.index(0) if 0 in added else len(ids)
        return ids[:start], ids[start + added.count(0) :]

    @cached_property
    def _anchor(self) -> tuple[int, str]:
        anchor = self.token_to_id("a") or self.encode("a", add_special_tokens=False)[-1]
        return anchor, self.decode(anchor)

    def _suffix_sizes(self, text: str) -> Iterator[tuple[int, int]]:
        """Starts of ever longer suffixes, each with a lower bound on its number of tokens."""
        total = 0
        for stop in range(len(text), 0, -_PIECE_CHARS):
            start = max(stop - _PIECE_CHARS, 0)
            total += len(self.encode(text[start:stop], add_special_tokens=False)) - _CUT_TOKENS
            yield start, total


class BatchEncoding(dict[str, Any]):
    """What calling a tokenizer gives: `input_ids`, as a key and as an attribute."""

    @property
    def input_ids(self) -> Any:
        return self["input_ids"]


def load_tokenizer(args: EngineArgs, config: ModelConfig) -> Tokenizer:
    # One text is encoded at a time, so the library's thread pool would only take memory.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    files = config.tokenizer_files(args)
    if isinstance(files, GgufFile):
        from snugllm.text.gguf_vocabulary import load_vocabulary

        backend, special_tokens, templates = load_vocabulary(files)
        if files.name == VOCABULARY:
            templates = find_templates(files.files, {}) or templates
    else:
        own = args.chat_template is None
        backend, special_tokens, templates = load_other(files, own) or _load_files(files, own)
    if args.chat_template is not None:
        templates = {"default": read_template(args.chat_template)}
    return Tokenizer(backend, special_tokens, templates, args.trust_chat_control_tokens)


def _load_files(
    files: ModelFiles, with_templates: bool
) -> tuple[tokenizers.Tokenizer, dict[str, str], dict[str, str]]:
    backend = _load_backend(files)
    settings = files.json("tokenizer_config.json") or {}
    _mark_spaces_as_llama_does(backend, settings)
    _add_missing_tokens(backend, settings.get("added_tokens_decoder") or {})
    named = settings
    if "added_tokens_decoder" not in settings:
        named = {**settings, **(files.json("special_tokens_map.json") or {})}
    contents = {name: named.get(name) for name in _SPECIAL_NAMES}
    contents = {n: c.get("content") if isinstance(c, dict) else c for n, c in contents.items()}
    special_tokens = {name: each for name, each in contents.items() if isinstance(each, str)}
    return backend, special_tokens, find_templates(files, settings) if with_templates else {}


def _load_backend(files: ModelFiles) -> tokenizers.Tokenizer:
    import tokenizers

    path = files.first("tokenizer.json", "tokenizer.model")
    if path is None:
        raise ModelError(
            f"{files.name} has no tokenizer.json, tokenizer.model, tekken.json or vocab file. "
            f"{files.missing_file_advice()} To take one from elsewhere, set tokenizer; to work "
            "with token ids alone, set skip_tokenizer_init=True."
        )
    if path.name == "tokenizer.model":
        from snugllm.text.sentencepiece import load_sentencepiece

        return load_sentencepiece(files)
    try:
        try:
            backend = tokenizers.Tokenizer.from_file(str(path))
        except Exception:  # The library raises nothing narrower, and reads only plain UTF-8.
            from snugllm.config.text_files import read_text

            backend = tokenizers.Tokenizer.from_str(read_text(path))
    except Exception as error:
        raise ModelError(f"{path} is damaged ({error}). Download or copy it again.") from None
    backend.no_truncation()
    backend.no_padding()
    return backend


def _mark_spaces_as_llama_does(backend: tokenizers.Tokenizer, settings: Mapping[str, Any]) -> None:
    """Llama 2's tokenizer.json puts a space before each stretch of text while it normalizes, and so
    finds a `normalized` `<s>` only after one. transformers replaces that step, and so do we."""
    from tokenizers import pre_tokenizers

    name = settings.get("tokenizer_class") or "LlamaTokenizer"
    if name not in _LLAMA_CLASSES or "Prepend" not in repr(backend.normalizer):
        return
    scheme = "always" if settings.get("legacy") else "first"
    if settings.get("add_prefix_space") is False:
        scheme = "never"
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    # The library finds added tokens by patterns that it made with the old normalizer.
    backend.add_tokens(list(backend.get_added_tokens_decoder().values()))


def _add_missing_tokens(backend: tokenizers.Tokenizer, listed: Mapping[str, Any]) -> None:
    """Some checkpoints list their last tokens only in tokenizer_config.json."""
    from tokenizers import AddedToken

    missing = [
        AddedToken(
            token["content"], **{flag: token[flag] for flag in _TOKEN_FLAGS if flag in token}
        )
        for index, token in sorted(listed.items(), key=lambda item: int(item[0]))
        if backend.id_to_token(int(index)) is None
    ]
    if missing:
        backend.add_tokens(missing)
