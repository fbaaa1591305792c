"""What a model family tells the engine about its media.

An item passes three stages. `layout` sees only its header, so a request is counted, sized and
refused before anything is decoded. `preprocess` fills a compact payload, which is what the cache
holds. `encoder_inputs` turns one slice of the payload into inputs for `Backend.encode`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

from snugllm.arrays import Array, Ints
from snugllm.config.multimodal import Modality
from snugllm.record import record

if TYPE_CHECKING:
    from PIL.Image import Image

Options = Mapping[str, Any]
"""One modality's `mm_processor_kwargs`: every key of `Processor.defaults`, with overrides."""

Tokenize = Callable[[str], list[int]]
"""Text to ids. It recognises special tokens in the text, and adds none."""


class Sound(NamedTuple):
    """What stands out from the background of a piece of audio. Times are in seconds."""

    level: float = 1.0
    """The root mean square of its loudest tenth of a second, where full scale is 1."""
    start: float = 0.0
    end: float = 0.0
    seconds: float = 0.0
    """How much of that span. Steady noise has none."""

    @property
    def is_silent(self) -> bool:
        return self.level < 1e-4  # Three steps of 16-bit audio, which is above any dither.


@record
class Header:
    """What is known of an item before it is decoded. Sizes are those of the upright picture."""

    modality: Modality
    width: int = 0
    height: int = 0
    num_frames: int = 1
    fps: float | None = None
    """A clip lasts `num_frames / fps`. None for frames that the caller has already sampled."""
    num_samples: int = 0
    """At the processor's `sample_rate`, and never more than its `window_samples`."""
    sound: Sound = Sound()

    @classmethod
    def from_fields(cls, fields: Sequence[Any]) -> Header:
        """Undoes `astuple`, also after a trip through JSON."""
        return replace(cls(*fields), sound=Sound(*fields[-1]))


@record
class Slice:
    """One run of an encoder: the least that it can take at once, such as a tile or a frame."""

    encoder: str
    """A key of `Model.encoders`."""
    num_rows: Mapping[str, int]
    """Every row count of that program, by name. They size its arena."""
    num_embeddings: int
    """Rows of its output. 0 for an encoder that fills a cross-attention cache."""


@dataclass(frozen=True, eq=False)
class Layout:
    """All that follows from an item's header and options. A family may subclass it."""

    text: str
    """Replaces the placeholder. It holds one embedding token for each row of `slices`, in order."""
    slices: tuple[Slice, ...]
    payload_shape: tuple[int, ...]
    payload_type: Literal["uint8", "float32"] = "uint8"
    frame_size: tuple[int, int] = (0, 0)
    """The largest width and height that a picture is resized to."""
    frames: tuple[int, ...] = (0,)
    """Which of a clip's frames are used, in rising order. One may be repeated."""
    positions: Ints | None = None
    """`[embeddings, axes]` rotary positions, from 0. The text after resumes past the largest.

    With fewer rows, they serve each run of so many embeddings, and text may lie between the runs.
    """

    @property
    def num_embeddings(self) -> int:
        return sum(each.num_embeddings for each in self.slices)


class Processor(ABC):
    """One family's preprocessing, built from its `ModelConfig` alone. It holds no changing state.

    The planner builds it too, so construction reads only small JSON files and imports no decoder.
    """

    max_items: ClassVar[Mapping[Modality, int | None]]
    """The modalities that the model takes, each with its own limit per prompt if it has one."""
    placeholders: ClassVar[Mapping[Modality, str]] = {}
    """The text that `Layout.text` replaces. A family that has none overrides `build_prompt`."""
    chat_placeholders: ClassVar[Mapping[Modality, str]] = {}
    """What stands for an item in a message, for chat templates that take only strings."""
    chat_as_text: ClassVar[frozenset[Modality]] = frozenset()
    """Modalities that the chat template would drop, so that they too enter it as text."""
    embedding_tokens: ClassVar[Mapping[Modality, str]] = {}
    """The token whose embedding a row of encoder output replaces."""
    bidirectional: ClassVar[bool] = False
    """Whether the tokens of one slice all see each other."""

    sample_rate: int = 0
    window_samples: int = 0
    """Longer audio is cut into pieces, and each is decoded as a sequence of its own."""

    @abstractmethod
    def defaults(self, modality: Modality) -> dict[str, Any]:
        """Every option that the modality takes, with the checkpoint's value or None.

        An override must be of its default's kind: a flag, a positive number, or a mapping, which
        is merged. `layout` checks the rest.
        """

    @abstractmethod
    def largest(self, modality: Modality, options: Options) -> Header:
        """An item with as many tokens and as large a slice as the options allow."""

    @abstractmethod
    def layout(self, header: Header, options: Options) -> Layout:
        """Raises `RequestError` for an item or an option that the model cannot take."""

    @abstractmethod
    def preprocess(self, layout: Layout, decoded: Iterator[Image] | Array, payload: Array) -> None:
        """Fills all of `payload`.

        `decoded` is mono float32 audio, or yields an upright RGB picture for each of
        `layout.frames`. A picture must not be changed, nor kept once the next is asked for. It may
        be smaller than its header said, but not than `frame_size`: take geometry from `layout`.
        """

    @abstractmethod
    def encoder_inputs(self, layout: Layout, payload: Array, index: int) -> dict[str, Array]:
        """The inputs of `layout.slices[index]`. The engine adds a cross group's `slots.<group>`."""

    def build_prompt(
        self, prompt: str | Sequence[int], layouts: Sequence[Layout], tokenize: Tokenize
    ) -> list[int]:
        """The ids of a prompt with media, in a family whose prompts have no placeholders."""
        raise NotImplementedError
