"""Measures decoding with and without speculation, on prompts that are new to the model, and compares the replies."""

import argparse
import itertools
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenloom
from benchmarks import models
from tokenloom.model import pipeline_of

KINDS = ["Q4_K_M", "Q8_0"]
DRAFTERS = {"text": None, "135M": models.SMALL}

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
LETTER = (
    "Write a short, formal email to {}, confirming that order {} has shipped, and how to track or return it. "
    "Sign it as the support team of Harrow Wool."
)
EVENT = {"year": {"type": "integer"}, "person": {"type": "string"}, "what_happened": {"type": "string"}}
EVENTS = {
    "type": "array",
    "items": {"type": "object", "properties": EVENT, "required": list(EVENT), "additionalProperties": False},
    "minItems": 3,
}
GREEDY = {"temperature": 0}
SAMPLED = {"temperature": 0.8, "top_k": 40, "top_p": 0.95}


@dataclass(frozen=True)
class Task:
    """`earlier` is asked before each of the prompts, and is not timed."""

    name: str
    prompts: Sequence[str]
    options: dict[str, Any]
    earlier: str | None = None


TASKS = {
    "quote": Task("Quote a passage", [f"Repeat this text word for word.\n\n{PASSAGE}"], GREEDY),
    "spelling": Task("Correct its spelling", [f"Correct the spelling mistakes in this text.\n\n{MISSPELT}"], GREEDY),
    "edit": Task(
        "Edit a function", [f"```python\n{CODE}```\nRewrite this code with `totals` renamed to `sums`."], GREEDY
    ),
    "schema": Task(
        "Extract, under a schema",
        [f"{PASSAGE}\n\nList the events in JSON, each with its {', '.join(EVENT)}."],
        GREEDY | {"json_schema": EVENTS},
    ),
    "earlier": Task(
        "A letter like an earlier one",
        [LETTER.format("Mr Okafor", 88213)],
        GREEDY,
        LETTER.format("Ms Lindqvist", 41770),
    ),
    "greedy": Task("Open chat, greedy", QUESTIONS, GREEDY),
    "sampled": Task("Open chat, sampled", QUESTIONS, SAMPLED),
}


class Session:
    """Asks a model for replies that nothing in it knows: each has its own first message, seed and tenant."""

    def __init__(self, model: tokenloom.Model, tokens: int) -> None:
        self._pipeline, self._tokens, self._numbers = pipeline_of(model), tokens, itertools.count()
        self._reply("What is a loom?", next(self._numbers), GREEDY | {"max_tokens": 32})  # it learns the steps' costs

    def _reply(self, prompt: str, number: int, options: dict[str, Any]) -> tokenloom.Completion:
        system = {"role": "system", "content": f"Conversation {number}. You are a helpful assistant."}
        options = {"max_tokens": self._tokens, "seed": number} | options
        job = self._pipeline.prepare([system, {"role": "user", "content": prompt}], options)
        job.tenant = str(number)
        self._pipeline.run([job])
        assert job.completion
        return job.completion

    def rates(self, task: Task) -> tuple[float, float]:
        """Tokens a second after the first, by the wall clock: without speculation and with it."""
        tokens, seconds = 0, {True: 0.0, False: 0.0}
        for prompt, number in zip(task.prompts, self._numbers, strict=False):
            if task.earlier:
                self._reply(task.earlier, number, task.options)
            replies = {each: self._reply(prompt, number, task.options | {"speculate": each}) for each in (True, False)}
            if replies[True].token_ids != replies[False].token_ids:
                raise RuntimeError(f"Speculation changed the reply to {prompt!r}")
            tokens += len(replies[True].token_ids) - 1
            for speculate, reply in replies.items():
                seconds[speculate] += reply.timings.total_seconds - reply.timings.first_token_seconds
        return tokens / seconds[False], tokens / seconds[True]


def rows(args: argparse.Namespace) -> Iterator[str]:
    """Tabulates the rounds' medians."""
    yield "| Model | Drafts | Task | Without, tokens/s | With | Times |\n| --- | --- | --- | ---: | ---: | ---: |"
    for kind, drafter in itertools.product(args.formats, args.drafters):
        source = models.gguf_of(args.model, kind, args.store, args.llama_quantize)
        with tokenloom.load(source, threads=args.threads, draft_model=DRAFTERS[drafter]) as model:
            session = Session(model, args.tokens)
            for task in map(TASKS.__getitem__, args.tasks):
                rates = [session.rates(task) for _ in range(args.rounds)]
                plain, fast = (statistics.median(column) for column in zip(*rates, strict=True))
                ratio = statistics.median(after / before for before, after in rates)
                yield f"| {args.model} {kind} | {drafter} | {task.name} | {plain:.1f} | {fast:.1f} | {ratio:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_quantize", type=Path, help="llama.cpp's llama-quantize, which writes the GGUF files")
    parser.add_argument("--model", choices=models.HUB_MODELS, default="1.7B")
    parser.add_argument("--formats", nargs="+", default=KINDS)
    parser.add_argument("--drafters", nargs="+", choices=DRAFTERS, default=list(DRAFTERS))
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--tokens", type=int, default=256, help="the most in a reply")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--store", type=Path, default=models.DEFAULT_STORE)
    for row in rows(parser.parse_args()):
        print(row, flush=True)


if __name__ == "__main__":
    main()
