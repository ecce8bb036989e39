"""The recurrences of DeltaNet and Mamba-2 in plain PyTorch, a chunk of tokens at a time."""

import torch
from torch import Tensor
from torch.nn import functional

CHUNK_TOKENS = 64


def _chunked(x: Tensor) -> Tensor:
    """From [sequences, tokens, heads, width] to [chunks, sequences, heads, size, width], padded with zeros."""
    size = min(x.shape[1], CHUNK_TOKENS)
    chunks: Tensor = functional.pad(x, (0, 0, 0, 0, 0, -x.shape[1] % size)).unflatten(1, (-1, size))
    return chunks.permute(1, 0, 3, 2, 4)


def _fading(decays: Tensor) -> tuple[Tensor, Tensor]:
    """From chunks of log decays, returns what each token has left of every earlier one, and of the chunk's start."""
    # Summed from each token on: a difference of running sums would lose a slow decay that follows a fast one.
    between = decays.expand(*decays.shape[:-1], decays.shape[-2]).tril(-1).cumsum(-2).exp().tril()
    return between, decays.cumsum(-2).exp()


def selective_scan(parts: list[Tensor], memory: Tensor) -> tuple[Tensor, Tensor]:
    """Runs Mamba-2's scan on C, B, what each token writes, and log decays, each [sequences, tokens, heads, width]."""
    queries, keys, values, decays = map(_chunked, parts)
    between, since_start = _fading(decays)
    within, faded_keys = (between * (queries @ keys.mT)) @ values, keys.mT * between[..., -1:, :]
    outputs = []
    for chunk in range(len(keys)):
        outputs.append(since_start[chunk] * (queries[chunk] @ memory) + within[chunk])
        memory = since_start[chunk, ..., -1:, :] * memory + faded_keys[chunk] @ values[chunk]
    return torch.cat(outputs, 2).transpose(1, 2)[:, : parts[0].shape[1]], memory


def delta_rule(parts: list[Tensor], memory: Tensor) -> tuple[Tensor, Tensor]:
    """Runs the delta rule on queries, keys, values, strengths and log decays, each [sequences, tokens, heads, width].

    What a token writes depends linearly on what those before it in its chunk wrote, and on the memory at the chunk's
    start. One triangular solve unrolls that for all chunks, so only the memory is passed along in a loop.
    """
    tokens = parts[0].shape[1]
    queries, keys, values, strengths, decays = map(_chunked, parts)
    between, since_start = _fading(decays)
    written, recalled = torch.linalg.solve_triangular(
        strengths * between * (keys @ keys.mT),
        strengths * torch.cat([values, since_start * keys], -1),
        upper=False,
        unitriangular=True,
    ).tensor_split([values.shape[-1]], -1)
    scores = between * (queries @ keys.mT)
    faded_queries, faded_keys = since_start * queries, keys.mT * between[..., -1:, :]
    outputs = []
    for chunk in range(len(keys)):
        updates = written[chunk] - recalled[chunk] @ memory
        outputs.append(faded_queries[chunk] @ memory + scores[chunk] @ updates)
        memory = since_start[chunk, ..., -1:, :] * memory + faded_keys[chunk] @ updates
    return torch.cat(outputs, 2).transpose(1, 2)[:, :tokens], memory
