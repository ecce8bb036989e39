"""Calls a model's forward function, whose arguments differ from family to family."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache

from tokenloom.backends.transformers import caches

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


@dataclass(frozen=True)
class ModelRunner:
    """A model, and the arguments that it takes. Its logits are float32, a row for each wanted token."""

    model: Any
    device: torch.device
    vocab_size: int
    cache_name: str | None
    trims: bool  # it can leave out the logits that are not wanted
    positions: bool  # it is told them
    given_cache: bool = False  # it does not make its own

    @classmethod
    def of(cls, model: Any, device: torch.device, vocab_size: int) -> Self:
        names = inspect.signature(model.forward).parameters
        cache_name = next((name for name in _CACHE_NAMES if name in names), None)
        return cls(model, device, vocab_size, cache_name, "logits_to_keep" in names, "position_ids" in names)

    def _call(self, ids: Tensor, cache: Any, wanted: int, inputs: dict[str, Any]) -> tuple[Tensor, Any]:
        if self.trims:
            inputs["logits_to_keep"] = max(wanted, 1)  # 0 means all
        if self.cache_name:
            inputs[self.cache_name] = cache
        output = self.model(input_ids=ids, use_cache=bool(self.cache_name), return_dict=True, **inputs)
        logits = output.logits[:, output.logits.shape[1] - wanted :, : self.vocab_size]
        returned = getattr(output, self.cache_name, None) if self.cache_name else None
        return logits.flatten(0, 1).to(torch.float32, copy=not self.trims), cache if returned is None else returned

    def run(self, tokens: Sequence[int], start: int, cache: Any, wanted: int) -> tuple[Tensor, Any]:
        """Runs tokens of one sequence. `cache` holds the `start` tokens before them, and is used up."""
        if cache is None and self.given_cache:
            cache = DynamicCache(config=self.model.config.get_text_config(decoder=True))
        end = start + len(tokens)
        inputs = {"position_ids": torch.arange(start, end, device=self.device)[None]} if self.positions else {}
        return self._call(torch.tensor([list(tokens)], device=self.device), cache, wanted, inputs)

    def run_together(self, tokens: Sequence[int], starts: Sequence[int], own: list[Any]) -> tuple[Tensor, list[Any]]:
        """Runs one token for each of some plain caches, as in transformers' own padded batch."""
        ids, positions = torch.tensor([tokens, starts], device=self.device)[:, :, None]
        mask = torch.arange(max(starts), -1, -1, device=self.device) <= positions
        inputs = {"attention_mask": mask.long()} | ({"position_ids": positions} if self.positions else {})
        logits, batch = self._call(ids, caches.merged(own, starts), 1, inputs)
        return logits, caches.split(batch, [start + 1 for start in starts])
