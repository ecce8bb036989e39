"""Ends a model in a pooler, which gives a text's vector or a pair's score, and runs such a model."""

from dataclasses import replace
from functools import reduce
from typing import Protocol

from tokenloom.checkpoint.matrix import Matrix
from tokenloom.checkpoint.pooling import DenseModule, NormModule, PoolingSettings
from tokenloom.checkpoint.weights import Weights
from tokenloom.models import parts
from tokenloom.models.architecture import Architecture, Dense, Norm, Pooler
from tokenloom.models.forward import StepOps, X, final_hidden


class PoolingOps(StepOps[X], Protocol[X]):
    def segments(self, table: Matrix) -> X:
        """Gives each token the row of the text that it is in: the first of a pair, or the second."""

    def pool(self, x: X, mode: str) -> X:
        """Gives each wanted row the pooling of its text."""


def through(ops: StepOps[X], steps: tuple[Dense | Norm, ...], x: X) -> X:
    for step in steps:
        x = ops.norm(x, step) if isinstance(step, Norm) else ops.linear(x, [step.linear], step.activation)
    return x


def pooled(ops: PoolingOps[X], model: Architecture) -> X:
    """Runs a whole model that has a pooler."""
    assert model.pooler
    x = final_hidden(ops, model, not model.needs_whole_texts, ops.segments(model.segments) if model.segments else None)
    if model.needs_whole_texts:
        rows = [ops.wanted(x) if mode == "lasttoken" else ops.pool(x, mode) for mode in model.pooler.modes]
        x = reduce(ops.joined, rows)
    return through(ops, model.pooler.steps, x)


def with_pooler(model: Architecture, weights: Weights, settings: PoolingSettings) -> Architecture:
    """Puts the checkpoint's pooler in place of the head. A classifier, which the family has read, stays."""
    if model.pooler:
        return model
    pooler = Pooler(settings.modes)
    for module in settings.modules:
        pooler = replace(pooler, steps=(*pooler.steps, _step(weights, module, pooler.width(model.width))))
    return replace(model, head=None, soft_cap=0.0, pooler=pooler)


def _step(weights: Weights, module: DenseModule | NormModule, width: int) -> Dense | Norm:
    if isinstance(module, NormModule):
        return parts.layer_norm(weights, module.name, width, module.epsilon)
    return Dense(parts.linear(weights, module.name, module.outputs, width, module.bias, True), module.activation)
