"""Watches and steers a model's steps."""

from dataclasses import replace

from tokenloom.engine.speculation.costs import Costs
from tokenloom.model import pipeline_of


def engine_of(model):
    return pipeline_of(model).engine


def backend_of(model):
    return engine_of(model).backend


def touched_pages(model):
    """How many pages of the KV cache have ever been used, and so take memory."""
    return engine_of(model).scheduler.table._untouched


def limit_rows(model, rows):
    """Lets each step want logits for at most `rows` positions."""
    scheduler = engine_of(model).scheduler
    scheduler._limits = replace(scheduler._limits, step_rows=rows)
    return model


def assert_idle(model):
    engine = engine_of(model)
    assert engine.scheduler.table.available == engine.scheduler.table.pages
    assert not engine._jobs


def spy(model, before=lambda batch: None):
    """Records each step's (start, count) pairs."""
    cpu, steps = engine_of(model).backend, []
    step = cpu.step

    def spying(batch):
        steps.append([(work.start, work.count) for work in batch])
        before(batch)
        return step(batch)

    cpu.step = spying
    return steps


def limit_steps(monkeypatch, tokens):
    """For models that are loaded from now on."""
    monkeypatch.setattr("tokenloom.backends.cpu.backend.STEP_TOKENS", tokens)
    monkeypatch.setattr("tokenloom.backends.torch.stage.STEP_TOKENS", {"cpu": tokens, "cuda": tokens})
    monkeypatch.setattr("tokenloom.loading.transformers_assembly._STEP_TOKENS", tokens)


def ids_of(pieces):
    return [id for piece in pieces for id in piece.token_ids]


class FixedCosts(Costs):
    def record(self, count, seconds):
        pass

    record_draft = record


def fix_costs(model, cost=lambda count: 1 + count / 200, draft_share=0.01):
    """Takes the clock out of the choice of drafts. By default they are nearly free."""
    speculator = engine_of(model).speculator
    speculator.costs = FixedCosts(speculator.most_tokens, draft_share)
    speculator.costs.relative = [cost(count) for count in range(speculator.most_tokens + 1)]
    return model
