"""Rotary frequencies, from the old and the transformers-5 spellings of their settings."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from snugllm.arrays import Array, Ints
from snugllm.config.section import Section
from snugllm.graph.model import Rotary

_Scaling = Callable[[Array, Section], tuple[Array, float]]
"""From plain frequencies to scaled ones, and the factor on the table's cosines and sines."""

_SHARED_KEYS = (
    "rope_theta",
    "partial_rotary_factor",
    "max_position_embeddings",
    "original_max_position_embeddings",
)


def rope_settings(config: Section) -> Section:
    """The one object that transformers 5 keeps, filled in from the keys of older files."""
    settings = config.child("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    settings = settings.with_defaults(
        {k: v for k, v in config.child("rope_parameters").values.items() if k in _SHARED_KEYS}
    )
    return settings.with_defaults({key: config.get(key) for key in _SHARED_KEYS})


def read_rotary(settings: Section, head_size: int, default_base: float = 10_000.0) -> Rotary:
    key = "rope_type" if settings.has("rope_type") else "type"
    scaling: _Scaling = settings.choice(key, _SCALINGS, "default")
    share = 1.0 if scaling is _proportional else settings.number("partial_rotary_factor", 1.0)
    width = int(head_size * share)
    if width % 2 or not 0 < width <= head_size:
        expected = f"a fraction that leaves an even part of the head size ({head_size})"
        raise settings.invalid("partial_rotary_factor", expected)
    base = settings.number("rope_theta", default_base)
    if base <= 1:
        raise settings.invalid("rope_theta", "a number above 1")
    settings = Section({**settings.values, "rope_theta": base}, settings.source, settings.path)
    # Each step rounds to float32, as it did in training: far positions magnify the last bit.
    exponents = np.arange(0, width, 2, dtype=np.float32) / np.float32(width)
    plain = 1 / (base ** exponents.astype(np.float64)).astype(np.float32)
    frequencies, amplitude = scaling(plain, settings)
    has_axes = settings.has("mrope_section") or settings.get(key) == "mrope"
    axes = _axes(settings, width // 2) if has_axes else None
    rotary = Rotary(frequencies.astype(np.float32), amplitude, axes)
    if scaling is not _longrope:
        return rotary
    long = _divided(plain, settings, "long_factor")
    original = settings.count("original_max_position_embeddings")
    return replace(rotary, long_frequencies=long, long_after=original)


def _axes(settings: Section, num_frequencies: int) -> Ints:
    """M-RoPE gives frequencies to time, height and width: in three runs, or in turn."""
    sections = settings.counts("mrope_section")
    if len(sections) != 3 or sum(sections) != num_frequencies or 0 in sections:
        raise settings.invalid("mrope_section", f"three counts that add up to {num_frequencies}")
    if not settings.flag("mrope_interleaved"):
        return np.repeat(np.arange(3, dtype=np.int32), sections)
    turns, axes = np.divmod(np.arange(num_frequencies, dtype=np.int32), 3)
    return np.where(turns < np.array(sections)[axes], axes, 0)


def _unscaled(plain: Array, settings: Section) -> tuple[Array, float]:
    return plain, 1.0


def _linear(plain: Array, settings: Section) -> tuple[Array, float]:
    return plain / settings.number("factor"), 1.0


def _llama3(plain: Array, settings: Section) -> tuple[Array, float]:
    """Slows the frequencies that turn few times over the original context."""
    low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    if high <= low:
        raise settings.invalid("high_freq_factor", f"above low_freq_factor ({low})")
    turns = plain * (settings.count("original_max_position_embeddings") / math.tau)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return plain * kept + plain / settings.number("factor") * (1 - kept), 1.0


def _yarn(plain: Array, settings: Section) -> tuple[Array, float]:
    """YaRN (Peng et al., 2023): a ramp over the frequencies' indices, and a larger amplitude."""
    key = "max_position_embeddings"
    longest = settings.count(key) if settings.has(key) else None
    original = settings.count("original_max_position_embeddings", longest)
    factor = settings.number("factor", longest / original if longest else None)

    def index_at(turns: float) -> float:
        return len(plain) * math.log(original / (turns * math.tau), settings.number("rope_theta"))

    first = index_at(settings.number("beta_fast", 32))
    last = index_at(settings.number("beta_slow", 1))
    if settings.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    slowed = np.clip((np.arange(len(plain)) - first) / (last - first or 1e-3), 0, 1)

    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    amplitude = gain(1)
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        amplitude = gain(settings.number("mscale")) / gain(settings.number("mscale_all_dim"))
    frequencies = plain * (1 - slowed) + plain / factor * slowed
    return frequencies, settings.number("attention_factor", amplitude)


def _longrope(plain: Array, settings: Section) -> tuple[Array, float]:
    """LongRoPE (Ding et al., 2024), for a sequence within the original context."""
    original = settings.count("original_max_position_embeddings", least=2)
    factor = settings.number("factor", settings.count("max_position_embeddings") / original)
    amplitude = math.sqrt(1 + math.log(max(factor, 1), original))
    return _divided(plain, settings, "short_factor"), settings.number("attention_factor", amplitude)


def _divided(plain: Array, settings: Section, key: str) -> Array:
    factors = settings.numbers(key)
    if len(factors) != len(plain):
        raise settings.invalid(key, f"a list of {len(plain)} numbers")
    return plain / np.array(factors, np.float32)


def _by_divisors(plain: Array, settings: Section) -> tuple[Array, float]:
    """A GGUF file keeps only the outcome of Llama 3's and Gemma 4's rules."""
    return _divided(plain, settings, "divisors"), 1.0


def _proportional(plain: Array, settings: Section) -> tuple[Array, float]:
    """Pairs lie half a head apart, as if all of it turned, but only the fastest do."""
    turning = np.arange(len(plain)) < int(len(plain) * settings.number("partial_rotary_factor", 1))
    return plain * turning / settings.number("factor", 1), 1.0


_SCALINGS: dict[str, _Scaling] = {
    "default": _unscaled,
    "linear": _linear,
    "llama3": _llama3,
    # Dynamic scaling starts only past max_position_embeddings, which bounds max_model_len.
    "dynamic": _unscaled,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
    "divided": _by_divisors,
    "mrope": _unscaled,
}
