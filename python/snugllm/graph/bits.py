"""Codes of a few bits, laid end to end in a row of bytes from the lowest bit on."""

import numpy as np

from snugllm.arrays import Array


def pack_bits(codes: Array, bits: int) -> Array:
    """From uint8 `[rows, columns]`."""
    if bits == 8:
        return codes
    if bits == 4:
        pairs = _padded(codes, 2).view("<u2")
        return np.array(pairs | pairs >> 4, np.uint8)
    words = _padded(codes, 8).view("<u8")
    # Neighbours are joined into twos, fours and then all eight.
    for size in (1, 2, 4):
        low = words & _low_fields(8 * size, size)
        words = low | (words ^ low) >> np.uint64(size * (8 - bits))
    # As one item, a word's used bytes are copied at once.
    used = words.view(np.uint8).reshape(len(codes), -1, 8)[:, :, :bits].view(f"V{bits}")
    packed = used.copy().view(np.uint8).reshape(len(codes), -1)
    return np.ascontiguousarray(packed[:, : -(-codes.shape[1] * bits // 8)])


def unpack_bits(words: Array, bits: int) -> Array:
    """Splits each row's little-endian words into uint8 codes. A row may end in a few zeros."""
    packed = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return packed
    if bits == 4:
        pairs = np.multiply(packed, 0x10, dtype="<u2")
        pairs |= packed
        pairs &= 0x0F0F
        return pairs.view(np.uint8)
    eights = _padded(_padded(packed, bits).reshape(-1, bits), 8).view("<u8")
    for size in (4, 2, 1):
        low = eights & _low_fields(bits * size, size)
        eights = low | (eights ^ low) << np.uint64(size * (8 - bits))
    return eights.view(np.uint8).reshape(len(packed), -1)


def _padded(rows: Array, step: int) -> Array:
    padded = np.zeros((len(rows), -(-rows.shape[1] // step) * step), np.uint8)
    padded[:, : rows.shape[1]] = rows
    return padded


def _low_fields(bits: int, size: int) -> np.uint64:
    """The lowest `bits` of each run of `2 * size` bytes."""
    return np.uint64(sum(((1 << bits) - 1) << start for start in range(0, 64, 16 * size)))
