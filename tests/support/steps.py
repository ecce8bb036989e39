"""Watches and steers a model's steps."""

from dataclasses import replace

from tokenloom.engine.speculation.costs import StepCosts
from tokenloom.model import pipeline_of


def engine_of(model):
    return pipeline_of(model).engine


def backend_of(model):
    return engine_of(model).backend


def touched_pages(model):
    """How many pages of the KV cache have ever been used, and so take memory."""
    return engine_of(model).scheduler.cache.pool.touched


def limit_rows(model, rows):
    """Lets each step want logits for at most `rows` positions."""
    scheduler = engine_of(model).scheduler
    scheduler.limits = replace(scheduler.limits, step_rows=rows)
    return model


def assert_idle(model):
    engine = engine_of(model)
    assert engine.scheduler.cache.pool.available == engine.limits.pages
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


class FixedCosts(StepCosts):
    def record(self, count, seconds):
        pass

    record_draft = record


def fix_engine_costs(engine, cost=lambda count: 1 + count / 200, draft_share=0.01):
    """Takes the clock out of the choice of drafts. By default they are nearly free."""
    costs = engine.speculator.costs = FixedCosts(engine.speculator.costs.most_tokens, draft_share)
    costs.relative = [cost(count) for count in range(costs.most_tokens + 1)]


def fix_costs(model, *costs, **named):
    fix_engine_costs(engine_of(model), *costs, **named)
    return model


def force_drafts(model, draft):
    """Replaces the speculator's choice: `draft(job)` gives each job's draft, which is cut to the room that there is."""
    speculator = engine_of(model).speculator

    def propose(jobs, size):
        drafts, room = {}, speculator.costs.most_tokens - size
        for job in jobs:
            if tokens := draft(job)[: max(min(job.draft_room, room), 0)]:
                drafts[job], room = tokens, room - len(tokens)
        return drafts

    speculator.propose = propose


def forget_cache(model):
    engine = engine_of(model)
    engine._reset_cache(engine.backend)
