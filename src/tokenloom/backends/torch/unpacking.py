"""Unpacks words into codes, with rows as the last axis. docs/weights.md describes the planes of coded groups.

Nothing here copies from the host, so a CUDA graph can capture it.
"""

import torch
from torch import Tensor

_SIGN_PLANES = 8


def planes_in_group(coding: str, entries: int, has_signs: bool) -> int:
    """Counts a coded group's planes, given the number of entries in its codebook."""
    if coding == "trits":
        return 13
    return _low_planes(coding) * (entries.bit_length() - 1) // 8 + _SIGN_PLANES * has_signs


def _low_planes(coding: str) -> int:
    return 16 if coding == "quads" else 8


def _range(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=like.device)


def fields(words: Tensor, bits: int, count: int) -> Tensor:
    """Unpacks int32 words [..., rows] into bit fields [..., count, rows]."""
    return (words.unsqueeze(-2) >> bits * _range(count, words)[:, None]).bitwise_and_(2**bits - 1)


def from_codebook(planes: Tensor, codebook: Tensor, coding: str, has_signs: bool) -> Tensor:
    """Unpacks [groups, planes, rows] into codes [groups, 256, rows]."""
    data, low = fields(planes, 8, 4), _low_planes(coding)  # [groups, planes, 4, rows]
    indices, shape = data[:, :low], (len(planes), -1, planes.shape[-1])
    if bits := len(codebook).bit_length() - 9:
        high = fields(data[:, low : low + low * bits // 8].flatten(2), bits, 8 // bits)
        indices = indices | high.reshape(indices.shape) << 8
    nibbles = fields(codebook[indices], 4, 8).unflatten(-2, (4, 2)).transpose(-3, -2)  # [..., quad, column, rows]
    codes: Tensor = (nibbles[..., :1, :, :] if coding == "quads" else nibbles).reshape(shape)
    if not has_signs:
        return codes
    signs: Tensor = (
        fields(data[:, -_SIGN_PLANES:].flatten(2), 1, 8).unflatten(2, (2, 4)).transpose(2, 3)
    )  # even, then odd
    return codes | signs.reshape(shape) << 3


def from_trits(planes: Tensor) -> Tensor:
    """Unpacks [groups, 13, rows] into codes [groups, 256, rows]. A byte is a fraction, with five digits in base 3."""
    data = fields(planes, 8, 4).flatten(1, 2) ^ 0x80
    digits = torch.stack([(data * 3**place & 0xFF) * 3 >> 8 for place in range(5)], 1)  # [groups, 5, 52, rows]
    runs = digits[:, :, :32], digits[:, :, 32:48], digits[:, :4, 48:]
    return torch.cat([run.flatten(1, 2) for run in runs], 1)
