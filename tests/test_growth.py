"""What a step costs does not grow with the load. These count operations; benchmarks/growth.py takes the times."""

import itertools
import sys
import threading
from pathlib import Path

import pytest
from support.steps import assert_idle, backend_of, engine_of, limit_steps, spy

import tokenloom
from benchmarks import growth
from tokenloom.chat.replies import argument_grammars, stray_calls
from tokenloom.model import pipeline_of

pytestmark = pytest.mark.timeout(120)
ENGINE = str(Path(tokenloom.__file__).parent / "engine")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return growth.write_model(tmp_path_factory.mktemp("growth") / "model", *growth.SHAPES["full"])


def engine_lines(work):
    lines, before = itertools.count(), sys.gettrace()

    def trace(frame, event, argument):
        if frame.f_code.co_filename.startswith(ENGINE):
            next(lines)
            return trace
        return None

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return next(lines)


@pytest.mark.parametrize("name", ["concurrent astreams", "threads that stream", "threads that generate"])
def test_a_reader_is_left_alone_while_its_request_is_queued(folder, monkeypatch, name):
    limit_steps(monkeypatch, 2)
    model, readers = tokenloom.load(folder, threads=1), 80
    engine, submitted, asked, queued = engine_of(model), itertools.count(1), itertools.count(), threading.Event()
    submit, wait, watch = engine.submit, engine.wait, engine.watch

    def counted(ready):
        return lambda: next(asked) >= 0 and ready()

    engine.submit = lambda jobs: submit(jobs) or (next(submitted) == readers and queued.set())
    engine.wait = lambda ready, *others: wait(counted(ready), *others)
    engine.watch = lambda ready, *others: watch(counted(ready), *others)
    steps = spy(model, lambda batch: queued.wait())
    growth.CASES[name].work(model, readers)
    assert next(asked) < readers / 4 * len(steps)
    wait(lambda: engine._driver is None)
    assert_idle(model)


def test_unread_streams_add_nothing_to_a_step_or_to_closing_one(folder):
    def lines(count):
        model = tokenloom.load(folder, threads=1)
        streams = [model.stream([id], **growth.PLAIN) for id in range(count)]
        model.generate([200], max_tokens=40, **growth.PLAIN)  # meanwhile they all pause
        return engine_lines(lambda: model.generate([201], max_tokens=8, **growth.PLAIN)), engine_lines(streams[0].close)

    assert lines(40) == pytest.approx(lines(4), rel=0.1)


def test_the_penalties_read_only_the_latest_tokens(folder):
    model, unread = tokenloom.load(folder, threads=1), []
    run = backend_of(model)._run

    def spying(sequences, *others):
        unread.extend(each["start"] - each.get("tally", {"length": 0})["length"] for each in sequences)
        return run(sequences, *others)

    backend_of(model)._run = spying
    growth.reply(model, 700, repetition_penalty=1.1)
    assert max(unread) < 320


def test_texts_that_stay_out_of_the_cache_do_not_wait_for_each_others_prefix(folder):
    model = tokenloom.load(folder, threads=1)
    steps = spy(model)
    jobs = [pipeline_of(model).prepare_ids_score([7] * 40 + [id], 40, 0) for id in range(10)]
    for job in jobs:
        job.cacheable = 0
    pipeline_of(model).run(jobs)
    assert len(steps) == 1


def test_each_tools_grammar_is_written_once_for_a_batch(folder):
    argument_grammars.json_arguments_grammar.cache_clear()
    model, tools = tokenloom.load(folder, threads=1), [{"name": f"f{index}"} for index in range(70)]
    for _ in range(2):
        model.stream([{"role": "user", "content": "Hi"}], tools=tools, tool_choice="required")
    assert argument_grammars.json_arguments_grammar.cache_info().misses == len(tools)


def test_a_long_answer_is_not_read_again_at_each_brace(folder, monkeypatch):
    lengths, is_in_code = [], stray_calls.is_in_code
    monkeypatch.setattr(stray_calls, "is_in_code", lambda text: lengths.append(len(text)) or is_in_code(text))
    growth.json_answer(tokenloom.load(folder, threads=1), 600)
    assert len(lengths) > 30
    assert max(lengths) <= 128
