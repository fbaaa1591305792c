"""All that the engine does with media, behind one object that a text model has too."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from snugllm._native import MediaCache
from snugllm.config import EngineArgs, ModelConfig
from snugllm.errors import RequestError
from snugllm.media.chat import Message, plain_text, split_chat
from snugllm.media.fetch import Fetcher
from snugllm.media.prompt import MediaPreparer, MediaPrompt, given_items
from snugllm.media.reader import Reader
from snugllm.media.settings import load_settings
from snugllm.media.workshop import Workshop
from snugllm.sampling_params import UnsetFloat

if TYPE_CHECKING:
    from snugllm._native import MediaCacheStats
    from snugllm.media.speech.listener import Listener
    from snugllm.media.speech.prompter import Task
    from snugllm.memory import MemoryPlan
    from snugllm.text.tokenizer import Tokenizer


class Media:
    """Methods up to `stats` are safe on any thread. The rest, and `encoder`, is the engine's."""

    def __init__(
        self,
        args: EngineArgs,
        config: ModelConfig,
        plan: MemoryPlan,
        tokenizer: Tokenizer | None,
        serving: bool = False,
    ) -> None:
        self._name = config.name
        self._has_towers = any(config.hf.get(key) for key in ("vision_config", "audio_config"))
        self._cache = MediaCache(plan.mm_processor_cache_bytes)
        self._workshop = Workshop(self._cache, plan.media.item_bytes if plan.media else 0)
        self.encoder_cache_rows = plan.media.encoder_cache_rows if plan.media else 0
        fetcher = Fetcher(args.allowed_local_media_path, args.allowed_media_domains, serving)
        settings = load_settings(args, config)
        self._processor = settings.processor if settings else None
        self._listener: Listener | None = None
        self._preparer, self.encoder = None, None
        self.required = bool(settings and settings.processor.window_samples)
        """Whether every prompt needs media, as a speech model's does."""
        if settings is not None:
            from snugllm.media.encoder import MediaEncoder
            from snugllm.media.room import borrowed_bytes

            self._preparer = MediaPreparer(
                settings,
                Reader(settings.processor, fetcher, self._workshop, serving),
                self._cache,
                tokenizer,
                plan.max_model_len,
                plan.model().num_position_axes,
                partial(borrowed_bytes, plan, settings),
            )
            # A GPU runs a whole encoder sooner than its stages would come back to the host.
            in_stages = serving and plan.backend == "native"
            self.encoder = MediaEncoder(settings.processor, plan.model(), self._workshop, in_stages)
            if self.required and tokenizer is not None:
                from snugllm.media.speech.listener import Listener
                from snugllm.media.speech.prompter import Prompter

                prompter = Prompter(config, tokenizer, plan.max_model_len)
                self._listener = Listener(self._preparer, prompter)

    def writable_placeholders(self, control_tokens: Collection[str]) -> list[str]:
        """Those that a message may use to place its own items, such as InternVL's `<image>`."""
        texts = self._processor.placeholders.values() if self._processor else ()
        return [text for text in texts if not any(each in text for each in control_tokens)]

    def split_chat(
        self, messages: Sequence[Message], as_text: bool, writable: Collection[str] = ()
    ) -> tuple[list[Message], dict[str, Any]]:
        """The messages without their media, and the fields to add to the rendered prompt."""
        messages, fields = split_chat(messages, self._processor, as_text, writable)
        for modality, items in fields.get("multi_modal_data", {}).items():
            if self._preparer is None:
                raise self._text_only(modality)
            self._preparer.check_count(modality, len(items))
        return messages, fields

    def plain_prompt(self, messages: Sequence[Message]) -> str | None:
        """A conversation as a prompt, for the families that take media and have no template."""
        if self._processor is None or self._processor.placeholders:
            return None
        return plain_text(messages)

    def prepare(
        self, prompt: str | Sequence[int], fields: Mapping[str, Any], add_special_tokens: bool
    ) -> MediaPrompt | None:
        """None for a prompt that has no media."""
        if self._preparer is None:
            for modality in given_items(fields):
                raise self._text_only(modality)
            if fields.get("mm_processor_kwargs"):
                raise self._text_only("mm_processor_kwargs")
            return None
        if self.required and not given_items(fields):
            raise RequestError(
                f'{self._name} transcribes speech. Add multi_modal_data={{"audio": ...}}.', "audio"
            )
        if self._listener is not None:
            return self._listener.prepare(prompt, fields)
        return self._preparer.prepare(prompt, fields, add_special_tokens)

    def transcription(self, audio: object, task: Task, said: str | None = None) -> dict[str, Any]:
        """The prompt that has a recording heard. `said` is what was said before it."""
        if self._listener is None:
            raise RequestError(f"{self._name} cannot transcribe. Use a Whisper model.", "model")
        return self._listener.order(audio, task, said)

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """What takes the place of vLLM's defaults, which would sample a transcript and cut it."""
        return {"temperature": UnsetFloat(0), "max_tokens": None} if self.required else {}

    def reset(self) -> None:
        """Empties the preprocessing cache, and ends the decoder process until it is needed."""
        self._cache.clear()
        self._workshop.rest()

    def stats(self) -> MediaCacheStats:
        return self._cache.stats()

    def release(self) -> None:
        """Gives back everything. The scheduler must be restarted or dropped with it."""
        if self.encoder:
            self.encoder.forget()
        self.reset()

    def close(self) -> None:
        self.release()
        self._workshop.close()

    def memory_usage(self) -> dict[str, int]:
        outputs = list(self.encoder.outputs.values()) if self.encoder else []
        return {
            "mm_processor_cache_bytes": self._cache.stats().used_bytes,
            "encoder_cache_bytes": sum(each.nbytes for each in outputs),
        }

    def _text_only(self, param: str) -> RequestError:
        problem, cure = f"{self._name} takes only text", "Use a multimodal model"
        if self._has_towers:
            problem = f"snugllm runs only the text side of {self._name}"
            cure = "Send text alone, or use a family whose media are supported, such as Qwen3-VL"
        return RequestError(f"{problem}, and this request has {param}. {cure}.", param)
