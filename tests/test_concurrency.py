"""Threads, asyncio, cancellation, failures, interrupts and forks."""

import asyncio
import contextlib
import gc
import itertools
import math
import os
import random
import re
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import toys
from support.steps import assert_idle, engine_of, fix_costs, ids_of, limit_steps, spy

import tokenloom
from tokenloom.engine.generation import MAX_UNREAD
from tokenloom.text.detokenizer import Detokenizer

pytestmark = [pytest.mark.timeout(120), pytest.mark.backends("native", "torch", "transformers")]
FREE = {"max_tokens": 40, "ignore_eos": True, "seed": 1, "speculate": False}  # so that steps can be counted
PROMPTS = [toys.random_ids(20) + toys.random_ids(5 + 7 * i, i + 1) for i in range(12)]


@pytest.fixture(scope="module")
def solo(toy):
    return [tokenloom.load(toy("llama")).generate(prompt, **FREE).token_ids for prompt in PROMPTS]


@pytest.fixture(params=["plain", "lookup", "draft model"])
def cramped(request, toy):
    """A model whose cache evicts, in each way of decoding, with the options to give it and its solo answers."""
    draft = toy("llama") if request.param == "draft model" else None
    model = fix_costs(
        tokenloom.load(toy("llama"), cache_bytes=90_000, cache_bits=32, draft_model=draft), draft_share=0.2
    )
    options = FREE | {"logit_bias": {70: 7} if request.param == "lookup" else {}}
    solo = [model.generate(prompt, **options).token_ids for prompt in PROMPTS]
    return model, options | {"speculate": request.param != "plain"}, solo


def ask_from_threads(model, options):
    def ask(i):
        prompt = PROMPTS[i % 12]
        if i % 5 == 0:
            next(model.stream(prompt, **options))  # dropped, and at once sent again
        return ids_of(model.stream(prompt, **options)) if i % 2 else model.generate(prompt, **options).token_ids

    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(ask, range(96)))


def test_threads_get_their_solo_answers(toy, solo):
    """Some call the draft model while it drafts for the others."""
    draft = tokenloom.load(toy("llama"))
    model = fix_costs(tokenloom.load(toy("llama"), draft_model=draft))
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(ask_from_threads, [model, draft], [FREE | {"speculate": True}] * 2)) == [solo * 8] * 2
    assert_idle(model)
    assert_idle(draft)


def test_threads_get_their_solo_answers_when_the_cache_evicts(cramped):
    model, options, solo = cramped
    assert ask_from_threads(model, options) == solo * 8
    assert_idle(model)


def test_a_preempted_request_is_computed_again_and_not_sampled_again(toy, solo):
    model = tokenloom.load(toy("llama"), cache_bytes=90_000, cache_bits=32)
    steps = spy(model)
    assert [c.token_ids for c in model.generate_many([tokenloom.Request(p, seed=1) for p in PROMPTS], **FREE)] == solo
    assert sum(count > 1 for step in steps for _, count in step) > len(PROMPTS)
    assert_idle(model)


def test_decoding_goes_on_beside_a_long_prompt(toy, monkeypatch):
    limit_steps(monkeypatch, 50)
    model = tokenloom.load(toy("llama"))
    steps = spy(model)
    with model.stream([5], **FREE) as stream:
        next(stream)
        model.generate(toys.random_ids(120), max_tokens=1)
    assert steps == [[(0, 1)], [(1, 1), (0, 49)], [(2, 1), (49, 49)], [(3, 1), (98, 22)]]


@pytest.mark.parametrize("how", ["break", "close", "with", "queued"])
def test_leaving_a_stream_stops_the_work_and_frees_the_pages(model, solo, how):
    steps = spy(model)
    if how == "break":
        for _ in model.stream(PROMPTS[0], ignore_eos=True):
            break
    elif how == "queued":
        model.stream(PROMPTS[0], ignore_eos=True)
    else:
        stream = model.stream(PROMPTS[0], ignore_eos=True)
        next(stream)
        stream.close() if how == "close" else stream.__exit__(None, None, None)
        assert list(stream) == []
    assert len(steps) == (how != "queued")
    assert_idle(model)
    assert model.generate(PROMPTS[0], **FREE).token_ids == solo[0]
    assert {len(step) for step in steps} == {1}


def test_another_thread_can_close_a_stream_in_the_middle_of_its_prompt(toy, monkeypatch):
    limit_steps(monkeypatch, 16)
    model = tokenloom.load(toy("llama"))
    stream = model.stream(toys.random_ids(600))
    with ThreadPoolExecutor(1) as pool:
        steps = spy(model, lambda batch: batch[0].start == 32 and pool.submit(stream.close).result())
        assert list(stream) == []
    assert len(steps) == 3
    assert_idle(model)


def test_an_unread_stream_neither_slows_nor_starves_others(toy, solo):
    model = tokenloom.load(toy("llama"), cache_bytes=90_000, cache_bits=32)
    unread = model.stream(PROMPTS[0], **FREE)
    steps = spy(model)
    assert model.generate(PROMPTS[1], **FREE).token_ids == solo[1]
    assert sum(len(step) == 2 for step in steps) == MAX_UNREAD - 1  # one step went to their shared start
    assert model.generate(PROMPTS[11], **FREE | {"max_tokens": 80}).token_ids[:40] == solo[11]  # needs its pages
    assert ids_of(unread) == solo[0]


def test_an_exception_in_a_step_reaches_its_own_reader_only(model, solo):
    def fail(batch):
        if any(work.tokens[0] == 9 and work.start == 2 for work in batch):
            raise RuntimeError("broken")

    spy(model, fail)
    bystander, doomed = model.stream(PROMPTS[0], **FREE), model.stream([9], **FREE)
    assert len(list(itertools.islice(doomed, 2))) == 2
    with pytest.raises(RuntimeError, match="broken"):
        next(doomed)
    assert list(doomed) == []
    assert ids_of(bystander) == solo[0]

    async def read():
        return [piece async for piece in model.astream([9], **FREE | {"seed": 2})]

    with pytest.raises(RuntimeError, match="broken"):
        asyncio.run(read())
    assert_idle(model)


@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.backends("native", "torch")  # transformers shares no pages
def test_nan_fails_one_request_and_does_not_linger_in_recycled_pages(toy, copy_of, bits):
    folder = copy_of("llama")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][0] = torch.nan
    save_file(tensors, folder / "nan.safetensors")
    model = tokenloom.load(folder / "nan.safetensors", bits=bits, cache_bytes=40_000, cache_bits=32)
    options = FREE | {"logit_bias": {0: -1e9}}
    expected = tokenloom.load(toy("llama"), bits=bits).generate([5], **options).token_ids
    good, bad = model.generate_many([[5], [0] * 60], return_errors=True, **options)
    assert isinstance(bad, tokenloom.GenerationError)
    assert "NaN" in str(bad)
    for call in (model.logits, model.score):
        with pytest.raises(tokenloom.GenerationError, match="NaN"):
            call([0] * 80)
    assert good.token_ids == model.generate([5], **options).token_ids == expected


def test_async_streams_share_steps_and_leave_the_loop_free(model, solo):
    steps, threads = spy(model, lambda batch: threads.add(threading.current_thread())), set()

    async def read(prompt):
        async with model.astream(prompt, **FREE) as stream:
            return ids_of([piece async for piece in stream])

    async def main():
        return await asyncio.gather(*map(read, PROMPTS), asyncio.to_thread(model.generate, [5], max_tokens=3))

    assert asyncio.run(main())[:-1] == solo
    assert max(map(len, steps)) > 6
    assert threading.main_thread() not in threads
    engine_of(model).wait(lambda: engine_of(model)._driver is None)
    assert_idle(model)


def test_cancelling_an_async_reader_cancels_its_request(model, solo):
    started, resume = threading.Event(), threading.Event()
    steps = spy(model, lambda batch: started.set() or resume.wait())

    async def main():
        stream = model.astream([5], ignore_eos=True)
        task = asyncio.ensure_future(anext(stream))
        await asyncio.to_thread(started.wait)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        resume.set()
        return stream

    stream = asyncio.run(main())
    assert model.generate(PROMPTS[0], **FREE).token_ids == solo[0]
    assert len(steps) == 1 + 40
    assert stream._job.done


def test_ctrl_c_in_a_step_keeps_the_cache_and_the_other_requests(model, solo):
    bystander = model.stream(PROMPTS[1], **FREE)
    steps = spy(model, lambda batch: len(steps) == 5 and signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        model.generate(PROMPTS[0], **FREE)
    assert len(steps) == 5
    assert ids_of(bystander) == solo[1]
    again = model.generate(PROMPTS[0], **FREE)
    assert (again.token_ids, again.usage.cached_tokens) == (solo[0], len(PROMPTS[0]) - 1)


def assert_sound(cramped, bystander, index):
    """After an interrupt. One that lands as the bystander takes in a token may fail it, but never changes its text."""
    model, options, solo = cramped
    pieces = []
    try:
        pieces.extend(bystander)
        assert ids_of(pieces) == solo[3]
    except tokenloom.GenerationError as error:
        assert "interrupted" in str(error)  # noqa: PT017
        assert ids_of(pieces) == solo[3][: len(pieces)]
    assert model.generate(PROMPTS[index], **options).token_ids == solo[index]
    assert_idle(model)


@pytest.mark.backends("native")  # slow elsewhere, and the engine is the same
def test_an_interrupt_in_any_of_the_engines_functions_leaves_it_sound(cramped):
    model, options, _ = cramped

    def interrupt_at(count):
        calls = itertools.count()

        def trace(frame, event, argument):
            name = frame.f_code.co_filename
            if "tokenloom" in name and frame.f_code.co_name != "<genexpr>" and next(calls) == count:
                raise KeyboardInterrupt

        return trace

    for count in random.Random(0).sample(range(1, 600), 80):
        bystander = model.stream(PROMPTS[3], **options)
        sys.settrace(interrupt_at(count))
        with pytest.raises(KeyboardInterrupt):
            model.generate(PROMPTS[count % 12], **options | {"max_tokens": 80})
        sys.settrace(None)
        assert_sound(cramped, bystander, count % 12)


@contextlib.contextmanager
def alarm_raises(error):
    def handler(number, frame):
        raise error

    previous = signal.signal(signal.SIGALRM, handler)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


@pytest.mark.timeout(120, method="thread")  # the other method needs the alarm
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_random_moments_leaves_the_model_sound(cramped, backend_in_use):
    (model, options, _), generator = cramped, random.Random(0)

    def generate_until_the_alarm(prompt):
        signal.setitimer(signal.ITIMER_REAL, generator.uniform(1e-5, 3e-3), 5)  # a finaliser may swallow one
        while True:
            model.generate(prompt, **options)

    for attempt in range(100 if backend_in_use == "native" else 4):
        bystander = model.stream(PROMPTS[3], **options)
        with alarm_raises(KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
            generate_until_the_alarm(PROMPTS[attempt % 12])
        assert_sound(cramped, bystander, attempt % 12)


@pytest.mark.backends("native")
def test_a_signal_handler_can_call_the_model_while_its_thread_waits_for_another(toy, solo):
    model, main, driving, answers = tokenloom.load(toy("llama")), threading.get_ident(), threading.Event(), []

    def signal_the_waiting_thread(batch):
        if not driving.is_set():
            driving.set()
            while len(engine_of(model)._sleepers.all) < 2:
                if engine_of(model)._sleepers.all:
                    signal.pthread_kill(main, signal.SIGUSR1)
                time.sleep(0.01)

    def handler(number, frame):
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        answers.append(model.generate(PROMPTS[1], **FREE).token_ids)

    spy(model, signal_the_waiting_thread)
    previous = signal.signal(signal.SIGUSR1, handler)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(model.generate, PROMPTS[0], max_tokens=1)
        driving.wait()
        answers.append(model.generate(PROMPTS[2], **FREE).token_ids)
    signal.signal(signal.SIGUSR1, previous)
    assert answers == solo[1:3]


@pytest.mark.timeout(120, method="thread")
@pytest.mark.parametrize("where", ["in a step", "in a draft model's step", "as a token is taken in"])
def test_an_exception_from_a_signal_handler_reaches_the_caller(toy, solo, monkeypatch, where):
    draft, calls, options = tokenloom.load(toy("llama")), itertools.count(), FREE | {"speculate": True}
    model = fix_costs(tokenloom.load(toy("llama"), draft_model=draft))

    def ring(*arguments):
        if next(calls) == 3:
            signal.raise_signal(signal.SIGALRM)

    if "step" in where:
        spy(draft if "draft" in where else model, ring)
    else:
        feed = Detokenizer.feed
        monkeypatch.setattr(Detokenizer, "feed", lambda *args, **named: ring() or feed(*args, **named))
    bystander = model.stream(PROMPTS[3], **options)
    with alarm_raises(TimeoutError), pytest.raises(TimeoutError):
        model.generate(PROMPTS[0], **options)
    assert_sound((model, options, solo), bystander, 0)


def test_a_batch_stops_at_its_first_failure(model):
    hopeless = tokenloom.Request([6], logit_bias=dict.fromkeys(range(toys.VOCAB_SIZE), -math.inf))
    steps = spy(model)
    with pytest.raises(tokenloom.GenerationError, match=r"Prompt 2: .*every token"):
        model.generate_many([[5], [7], hopeless, *[[8]] * 2000], **FREE)
    assert len(steps) == 1
    assert_idle(model)


@pytest.mark.skipif(sys.platform != "linux", reason="needs an enforced limit on address space")
def test_threads_that_cannot_start_give_a_clear_error(toy):
    script = """
import resource, sys, tokenloom
tokenloom.load(sys.argv[1], threads=1)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
before = resource.getrlimit(resource.RLIMIT_AS)
resource.setrlimit(resource.RLIMIT_AS, (used + 2**29, before[1]))
try:
    tokenloom.load(sys.argv[1], threads=200)
except tokenloom.ArgumentError as error:
    print(error)
resource.setrlimit(resource.RLIMIT_AS, before)
print(tokenloom.load(sys.argv[1], threads=2).generate([5], max_tokens=1, ignore_eos=True).finish_reason)
"""
    output = subprocess.check_output([sys.executable, "-c", script, toy("llama")], text=True)
    assert re.fullmatch(r"The system would not start 200 threads .* Lower threads\nlength\n", output)


def test_an_async_reader_is_told_if_its_driver_cannot_start(model, solo, monkeypatch):
    async def read():
        return ids_of([piece async for piece in model.astream(PROMPTS[0], **FREE)])

    def refuse(thread):
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        with pytest.raises(tokenloom.GenerationError, match="would not start a thread"):
            asyncio.run(read())
    assert_idle(model)
    assert asyncio.run(read()) == solo[0]


def test_closing_a_model_fails_its_requests_and_frees_it(toy):
    model = tokenloom.load(toy("llama"))
    stream, cpu = model.stream([5], ignore_eos=True), weakref.ref(engine_of(model).backend)
    next(stream)
    gc.disable()
    try:
        model.close()
        assert cpu() is None
    finally:
        gc.enable()
    model.close()
    for call in (lambda: next(stream), lambda: model.generate([5]), lambda: model.logits([5])):
        with pytest.raises(tokenloom.TokenloomError, match="closed"):
            call()


def test_closing_while_another_thread_drives(model):
    started = threading.Event()
    spy(model, lambda batch: started.set())
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(model.generate_many, [[5]] * 400, ignore_eos=True)
        started.wait()
        model.close()
        with pytest.raises(tokenloom.TokenloomError, match="closed"):
            running.result()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("mid_step", [False, True, "drafting"])
@pytest.mark.backends("native")  # the others refuse
def test_a_forked_child_generates_and_leaves_its_parent_alone(toy, solo, mid_step):
    draft, options = tokenloom.load(toy("llama"), threads=2), FREE | {"speculate": mid_step == "drafting"}
    model = fix_costs(tokenloom.load(toy("llama"), threads=3, cache_bytes=90_000, cache_bits=32, draft_model=draft))
    model.generate(PROMPTS[0], **options)
    parent, started, resume = os.getpid(), threading.Event(), threading.Event()
    spy(
        draft if mid_step == "drafting" else model, lambda _: os.getpid() == parent and (started.set() or resume.wait())
    )
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(model.generate, PROMPTS[0], **options)
        started.wait()
        if not mid_step:
            resume.set()
            running.result()
        if (child := os.fork()) == 0:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            right = False
            try:
                right = [model.generate(prompt, **options).token_ids for prompt in PROMPTS] == solo
                model.close()
            finally:
                os._exit(0 if right else 1)
        status = os.waitpid(child, 0)[1]
        resume.set()
        assert running.result().token_ids == solo[0]
    assert status == 0
