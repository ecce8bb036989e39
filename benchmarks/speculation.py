"""Measures decoding with and without speculation on SmolLM2-360M, and checks that the output is the same."""

import argparse
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tokenloom
from benchmarks import models

WEIGHTS = {"bits=4": 4, "bits=8": 8, "bfloat16": None}
NEW_TOKENS = 256

PASSAGE = (
    "The mill at Harrow Bridge was built in 1791 by a wool merchant named Edith Calloway, who had grown tired of "
    "sending her fleeces forty miles to be spun. She chose a bend where the river drops by the height of a door, and "
    "dug a channel to carry the water under the floor. For thirty years the wheel turned day and night. Children from "
    "the village swept the lint, their parents minded the frames, and on Saturdays a barge took the finished yarn down "
    "to the coast. When steam came to the valley, Calloway refused to buy an engine, saying that the river had never "
    "once sent her a bill. Her nephew was less stubborn. He raised a chimney in 1834, doubled the number of spindles, "
    "and went bankrupt within the decade. The building then served as a grain store, a school and a dance hall. Today "
    "it holds a small museum, and the wheel still turns on Sunday afternoons."
)
CODE = '''def summarise(orders, tax_rate=0.2):
    """Return the totals for each customer, largest first."""
    totals = {}
    for order in orders:
        if order.status == "cancelled":
            continue
        price = sum(line.quantity * line.unit_price for line in order.lines)
        if order.coupon is not None:
            price -= min(order.coupon.value, price)
        shipping = 0 if price > 50 else 4.95
        totals[order.customer] = totals.get(order.customer, 0) + price * (1 + tax_rate) + shipping
    ranked = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    return [(customer, round(total, 2)) for customer, total in ranked]
'''
MISSPELT = PASSAGE.replace("merchant", "merchent").replace("village", "vilage").replace("museum", "musuem")
QUESTIONS = [
    "Why is the sky blue?",
    "Tell me a story about a lighthouse keeper.",
    "What should I think about before adopting a dog?",
]
GREEDY = {"temperature": 0}
SAMPLED = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "seed": 1}


@dataclass(frozen=True)
class Task:
    name: str
    prompts: Sequence[str]
    options: dict[str, Any]


TASKS = [
    Task("Quote a passage", [f"Repeat this text word for word.\n\n{PASSAGE}"], GREEDY),
    Task("Correct its spelling", [f"Correct the spelling mistakes in this text.\n\n{MISSPELT}"], GREEDY),
    Task("Edit a function", [f"```python\n{CODE}```\nRewrite this code with `totals` renamed to `sums`."], GREEDY),
    Task("Open chat, greedy", QUESTIONS, GREEDY),
    Task("Open chat, sampled", QUESTIONS, SAMPLED),
]


def _rates(model: tokenloom.Model, task: Task) -> tuple[float, float]:
    """Tokens a second after the first, by the wall clock: without speculation and with it."""
    tokens, seconds = 0, [0.0, 0.0]
    for prompt in task.prompts:
        messages = [{"role": "user", "content": prompt}]
        replies = [
            model.generate(messages, max_tokens=NEW_TOKENS, speculate=speculate, **task.options)
            for speculate in (False, True)
        ]
        if replies[0].token_ids != replies[1].token_ids:
            raise RuntimeError(f"Speculation changed the reply to {prompt!r}")
        tokens += len(replies[0].token_ids) - 1
        for index, reply in enumerate(replies):
            seconds[index] += reply.timings.total_seconds - reply.timings.first_token_seconds
    return tokens / seconds[0], tokens / seconds[1]


def _row(model: tokenloom.Model, weights: str, name: str, task: Task, rounds: int) -> str:
    rates = [_rates(model, task) for _ in range(rounds)]
    plain, fast = (statistics.median(column) for column in zip(*rates, strict=True))
    ratio = statistics.median(after / before for before, after in rates)
    return f"| {weights} | {name} | {plain:.0f} | {fast:.0f} | {ratio:.2f} |"


def table(weights: Sequence[str] = tuple(WEIGHTS), rounds: int = 3, threads: int | None = None) -> str:
    """Tabulates the rounds' medians. The last row for each kind of weights has SmolLM2-135M as its draft model."""
    lines = ["| Weights | Task | Without, tokens/s | With | Times |", "| --- | --- | ---: | ---: | ---: |"]
    source = models.HUB_MODELS["360M"]
    for name in weights:
        with tokenloom.load(source, bits=WEIGHTS[name], threads=threads) as model:
            lines += [_row(model, name, task.name, task, rounds) for task in TASKS]
        with tokenloom.load(source, bits=WEIGHTS[name], threads=threads, draft_model=models.SMALL) as model:
            lines.append(_row(model, name, f"{TASKS[-1].name}, with a draft model", TASKS[-1], rounds))
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", nargs="+", choices=WEIGHTS, default=list(WEIGHTS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int)
    print(table(**vars(parser.parse_args())))


if __name__ == "__main__":
    main()
