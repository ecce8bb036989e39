"""Times each kind of work at one size and at ten times that, on a model so small that its arithmetic hides nothing."""

import argparse
import asyncio
import gc
import json
import random
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from safetensors.numpy import save_file

import tokenloom
from tokenloom import Model

MOST_RATIO = 12
WIDTH, WINDOW, CONTEXT = 32, 16, 2**17
MARKERS = ["<|im_start|>", "<|im_end|>", "<think>", "</think>", "<tool_call>", "</tool_call>"]
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n<tools>{% for tool in tools %}{{ tool | tojson }}\n{% endfor %}</tools>\n"
    'Call one as <tool_call>\n{"name": ..., "arguments": ...}\n</tool_call><|im_end|>\n{% endif %}'
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking %}<think>\n{% endif %}{% endif %}"
)
_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
PLAIN: dict[str, Any] = {"temperature": 1.0, "seed": 0, "ignore_eos": True, "speculate": False}
NO_MARKERS = dict.fromkeys(range(256, 256 + len(MARKERS)), -100.0)
SHAPES = {"full": (320, None), "windowed": (320, WINDOW), "wide": (160_000, WINDOW)}  # vocabulary and window


def write_model(folder: Path, vocab_size: int, window: int | None) -> Path:
    """Writes a random one-layer model over bytes. Its next token is nearly uniform."""
    folder.mkdir()
    config = {"model_type": "mistral", "vocab_size": vocab_size, "sliding_window": window, "eos_token_id": 257}
    config |= {"hidden_size": WIDTH, "intermediate_size": WIDTH, "max_position_embeddings": CONTEXT}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    (folder / "config.json").write_text(json.dumps(config))
    shapes: dict[str, tuple[int, ...]] = {"model.norm": (WIDTH,)}
    shapes |= dict.fromkeys(["model.embed_tokens", "lm_head"], (vocab_size, WIDTH))
    shapes |= {f"model.layers.0.{name}_layernorm": (WIDTH,) for name in ("input", "post_attention")}
    shapes |= {f"model.layers.0.self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"}
    shapes |= {f"model.layers.0.mlp.{name}_proj": (WIDTH, WIDTH) for name in ("gate", "up", "down")}
    rng = np.random.default_rng(0)
    tensors = {f"{name}.weight": 0.2 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({letter: id for id, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(MARKERS)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": MARKERS[1], "chat_template": TEMPLATE}))
    return folder


def _chat(index: int) -> list[dict[str, Any]]:
    return [{"role": "user", "content": f"Question {index}"}]


def _tools(count: int) -> list[dict[str, Any]]:
    return [{"name": f"tool{index}", "parameters": _PARAMETERS} for index in range(count)]


def _prompts(count: int, shared: int = 0) -> list[list[int]]:
    rng = random.Random(0)
    return [[7] * shared + rng.choices(range(256), k=4) for _ in range(count)]


def astreams(model: Model, count: int) -> None:
    async def read(prompt: list[int]) -> None:
        async for _ in model.astream(prompt, max_tokens=8, **PLAIN):
            pass

    async def read_all() -> None:
        await asyncio.gather(*map(read, _prompts(count)))

    asyncio.run(read_all())


def threads(model: Model, count: int, streamed: bool) -> None:
    gate = threading.Lock()  # a Barrier would wake them all at once, and CPython's cost for that is not linear

    def read(prompt: list[int]) -> object:
        with gate:
            options = {"max_tokens": 16, **PLAIN}
        return list(model.stream(prompt, **options)) if streamed else model.generate(prompt, **options)

    with ThreadPoolExecutor(count) as pool:
        with gate:
            replies = pool.map(read, _prompts(count))
        list(replies)


def streams_in_turn(model: Model, count: int) -> None:
    for stream in [model.stream(prompt, max_tokens=48, **PLAIN) for prompt in _prompts(count)]:
        list(stream)


def cancelling(model: Model, count: int) -> None:
    streams = [model.stream(prompt, **PLAIN) for prompt in _prompts(count)]
    model.generate([1], max_tokens=48, **PLAIN)  # meanwhile they all run ahead of their readers, and pause
    for stream in reversed(streams):
        stream.close()


def batch(model: Model, count: int, shared: int) -> None:
    model.generate_many(_prompts(count, shared), max_tokens=4, **PLAIN)


def batch_with_tools(model: Model, count: int, **options: Any) -> None:
    model.generate_many([_chat(index) for index in range(count)], tools=_tools(2), max_tokens=8, **PLAIN | options)


def batch_with_many_tools(model: Model, count: int) -> None:
    model.generate_many([_chat(0)] * 16, tools=_tools(count), tool_choice="required", max_tokens=1, **PLAIN)


def reply(model: Model, tokens: int, **options: Any) -> None:
    pieces = sum(1 for _ in model.stream(_chat(0), max_tokens=tokens, **PLAIN | options))
    assert pieces == tokens


def long_call(model: Model, tokens: int) -> None:
    reply(model, tokens, tools=_tools(2), tool_choice="required", logit_bias=dict.fromkeys(model.encode('"'), -100.0))


def json_answer(model: Model, tokens: int) -> None:
    """Each brace could start a call."""
    reply(model, tokens, tools=_tools(2), logit_bias=NO_MARKERS | dict.fromkeys(model.encode("{"), 4.0))


def with_option(model: Model, size: int, name: str, value: Callable[[int], object] = int, **options: Any) -> None:
    reply(model, 32, **{name: value(size)}, **options)


def _words(count: int) -> list[list[int]]:
    return [[id % 256, id // 256, 5] for id in range(count)]


def _stops(count: int) -> list[str]:
    return [f"stop {index}" for index in range(count)]


class Case(NamedTuple):
    shape: str
    size: int
    work: Callable[[Model, int], None]


def _reply(**options: Any) -> Case:
    return Case("windowed", 4000, partial(reply, **options))


def _option(size: int, name: str, value: Callable[[int], object] = int, **options: Any) -> Case:
    return Case("wide", size, partial(with_option, name=name, value=value, **options))


CASES = {
    "concurrent astreams": Case("full", 1000, astreams),
    "threads that stream": Case("full", 100, partial(threads, streamed=True)),
    "threads that generate": Case("full", 100, partial(threads, streamed=False)),
    "open streams, read in turn": Case("full", 200, streams_in_turn),
    "open streams, closed": Case("full", 200, cancelling),
    "batch": Case("full", 1000, partial(batch, shared=0)),
    "batch with a shared start": Case("full", 500, partial(batch, shared=100)),
    "batch with a window": Case("windowed", 500, partial(batch, shared=100)),
    "batch with tools": Case("full", 300, batch_with_tools),
    "batch with required tools": Case("full", 300, partial(batch_with_tools, tool_choice="required")),
    "tools in a batch": Case("windowed", 20, batch_with_many_tools),
    "reply": _reply(),
    "reply with drafts": _reply(speculate=True, temperature=0.0),
    "reply with penalties": _reply(repetition_penalty=1.1, presence_penalty=0.1, frequency_penalty=0.001),
    "reply with stop strings": _reply(stop=_stops(4)),
    "reply with logprobs": _reply(logprobs=5),
    "reply with no_repeat_ngram_size": _reply(no_repeat_ngram_size=3),
    "reply with bad words": _reply(bad_words_ids=_words(4)),
    "reply with tools": _reply(tools=_tools(2), logit_bias=NO_MARKERS),
    "reply with tools, full of braces": Case("windowed", 4000, json_answer),
    "reply that is one call": Case("windowed", 4000, long_call),
    "reply that is all thought": _reply(
        split_reasoning=True, template_args={"enable_thinking": True}, logit_bias=NO_MARKERS
    ),
    "top_k": _option(15_000, "top_k"),
    "top_k with top_p": _option(15_000, "top_k", top_p=0.9),
    "logprobs": _option(1000, "logprobs"),
    "logit_bias": _option(15_000, "logit_bias", lambda size: dict.fromkeys(range(size), 1.0)),
    "bad words": _option(5000, "bad_words_ids", _words),
    "stop strings": _option(25, "stop", _stops),
}
SAMPLERS: dict[str, dict[str, Any]] = {
    "no filter": {},
    "top_k=40": {"top_k": 40},
    "top_k=15000": {"top_k": 15_000},
    "top_k=150000": {"top_k": 150_000},
    "top_p=0.9": {"top_p": 0.9},
    "top_p=0.9, temperature=100": {"top_p": 0.9, "temperature": 100.0},
}


def seconds(folder: Path, work: Callable[[Model, int], None], size: int, rounds: int) -> float:
    """Returns the least CPU time of the rounds, each on a newly loaded model that a little of the work has warmed."""
    times = []
    for _ in range(rounds):
        with tokenloom.load(folder, threads=1) as model:
            work(model, 2)
            gc.collect()
            started = time.process_time()
            work(model, size)
            times.append(time.process_time() - started)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the cases whose names hold one of these")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    def is_chosen(name: str) -> bool:
        return any(word in name for word in options.words or [""])

    with tempfile.TemporaryDirectory() as store:
        folders = {name: write_model(Path(store, name), *shape) for name, shape in SHAPES.items()}
        print(f"| Work | Size | Time | At ten times | Ratio (at most {MOST_RATIO}) |\n| --- |" + " ---: |" * 4)
        for name in filter(is_chosen, CASES):
            shape, size, work = CASES[name]
            small, large = (seconds(folders[shape], work, each, options.rounds) for each in (size, 10 * size))
            print(f"| {name} | {size:,} | {small:.3f} s | {large:.3f} s | {large / small:.1f} |", flush=True)
        print(f"\n| Sampling from {SHAPES['wide'][0]:,} tokens | A step |\n| --- | ---: |")
        for name in filter(is_chosen, SAMPLERS):
            each = seconds(folders["wide"], partial(reply, **SAMPLERS[name]), 32, options.rounds) / 32
            print(f"| {name} | {each * 1e3:.2f} ms |", flush=True)


if __name__ == "__main__":
    main()
