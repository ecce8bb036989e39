"""Measures what a schema does to the answers of a model, how many sampled replies fit it, and what it costs."""

import argparse
import json
import statistics
import time
from typing import Any

import jsonschema

import tokenloom
from benchmarks.extraction import tasks
from benchmarks.models import SMALL

EXTRACTOR = "HuggingFaceTB/SmolLM2-360M-Instruct"
STRING, INTEGER, BOOLEAN = {"type": "string"}, {"type": "integer"}, {"type": "boolean"}


def record(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def array(items: Any, **limits: int) -> dict[str, Any]:
    return {"type": "array", "items": items, **limits}


# By what the model is asked to describe.
SCHEMAS: dict[str, dict[str, Any]] = {
    "a person": record(name=STRING, age=INTEGER, employed=BOOLEAN),
    "a film review's sentiment": record(label={"enum": ["good", "bad", "mixed"]}, score={"type": "number"}),
    "three fruits": array(STRING, minItems=3, maxItems=3),
    "a shop's order": record(id=INTEGER, items=array(record(name=STRING, count=INTEGER), minItems=1)),
    "a meeting": record(
        day={"type": "string", "format": "date"}, room={"type": "string", "pattern": "^[A-Z][0-9]{2}$"}
    ),
    "a place on a map": record(
        lat={"type": "number", "minimum": -90, "maximum": 90}, name={"type": ["string", "null"]}
    ),
    "a small family tree": record(name=STRING, children=array({"$ref": "#"}, maxItems=2)),
    "a circle or a square": {"anyOf": [record(radius=INTEGER), record(side=INTEGER)]},
    "a book": {"type": "object", "properties": {"title": STRING, "year": INTEGER}, "required": ["title"]},
    "a cat": {"type": "object"},
}


def _timed(model: tokenloom.Model, prompt: list[int], **options: Any) -> tuple[tokenloom.Completion, float]:
    start = time.perf_counter()
    return model.generate(prompt, speculate=False, **options), time.perf_counter() - start


def answers(model: tokenloom.Model, count: int) -> None:
    """Prints how many fields of the extraction tasks greedy replies get right, with and without a constraint."""
    every = tasks(count)
    schemas: dict[str, list[Any]] = {
        "no constraint": [None] * count,
        "json_object": [{"type": "object"}] * count,
        "a schema": [task.schema for task in every],
    }
    for label, own in schemas.items():
        requests = [tokenloom.Request(task.prompt, json_schema=each) for task, each in zip(every, own, strict=True)]
        replies = model.generate_many(requests, temperature=0, max_tokens=256)
        right = sum(task.fields_right(reply.text) for task, reply in zip(every, replies, strict=True))
        finished = sum(reply.finish_reason == "stop" for reply in replies)
        fields = sum(len(task.answer) for task in every)
        print(f"With {label}: {right} of {fields} fields right, and {finished} of {count} replies finished", flush=True)


def cost(model: tokenloom.Model, replies: int) -> None:
    """Prints how many sampled replies finish and are valid, and their time against as many free tokens."""
    cases = list(SCHEMAS.items())
    finished, valid, tokens, seconds, ratios = 0, 0, 0, [0.0, 0.0], dict[str, list[float]]()
    for seed in range(replies):
        subject, schema = cases[seed % len(cases)]
        prompt = model.encode([{"role": "user", "content": f"Describe {subject} in JSON."}])
        if seed < len(cases):  # so that both timed runs find the prompt cached, and the schema compiled
            model.generate(prompt, max_tokens=1, json_schema=schema)
        options = {"seed": seed, "temperature": 0.8, "top_k": 40, "top_p": 0.95}
        reply, bound = _timed(model, prompt, json_schema=schema, max_tokens=512, **options)
        _, free = _timed(model, prompt, ignore_eos=True, max_tokens=len(reply.token_ids), **options)
        if reply.finish_reason == "stop":
            finished += 1
            valid += jsonschema.Draft202012Validator(schema).is_valid(json.loads(reply.text))
        tokens, seconds = tokens + len(reply.token_ids), [seconds[0] + bound, seconds[1] + free]
        ratios.setdefault(subject, []).append(bound / free)
    medians = sorted((statistics.median(each), subject) for subject, each in ratios.items())
    print(f"Of {replies} replies, {finished} finished within 512 tokens, and {valid} of those are valid")
    print(f"Their {tokens} tokens took {seconds[0] / seconds[1]:.2f} times as long as that many without a schema")
    print("From {:.2f} for {} to {:.2f} for {}".format(*medians[0], *medians[-1]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help=f"by default {EXTRACTOR} for the tasks, and {SMALL} for the replies")
    parser.add_argument("--tasks", type=int, default=60, help="extraction tasks to mark")
    parser.add_argument("--replies", type=int, default=200, help="replies to sample and time")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    if args.tasks:
        answers(tokenloom.load(args.model or EXTRACTOR, bits=8, threads=args.threads), args.tasks)
    if args.replies:
        cost(tokenloom.load(args.model or SMALL, bits=8, threads=args.threads), args.replies)


if __name__ == "__main__":
    main()
