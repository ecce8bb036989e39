"""Threads, asyncio, cancellation, failures, interrupts and forks."""

import asyncio
import gc
import itertools
import os
import random
import signal
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import toys

import tokenloom
from tokenloom.backends.cpu import backend
from tokenloom.engine.generation import MAX_UNREAD

pytestmark = pytest.mark.timeout(120)
FREE = {"max_tokens": 40, "ignore_eos": True, "seed": 1}
PROMPTS = [toys.random_ids(20) + toys.random_ids(5 + 7 * i, i + 1) for i in range(12)]


@pytest.fixture(scope="module")
def solo(toy):
    return [tokenloom.load(toy("llama")).generate(prompt, **FREE).token_ids for prompt in PROMPTS]


def assert_idle(model):
    engine = model._engine
    assert engine.scheduler.table.available == engine.scheduler.table.pages
    assert not engine._jobs


def spy(model, before=lambda batch: None):
    """Records each step's (start, count) pairs."""
    cpu, steps = model._engine._backend, []
    step = cpu.step

    def spying(batch):
        steps.append([(work.start, work.count) for work in batch])
        before(batch)
        return step(batch)

    cpu.step = spying
    return steps


def ids_of(pieces):
    return [id for piece in pieces for id in piece.token_ids]


@pytest.mark.parametrize("cache_bytes", [None, 45_000])
def test_threads_get_their_solo_answers_even_when_the_cache_evicts(toy, solo, cache_bytes):
    model = tokenloom.load(toy("llama"), cache_bytes=cache_bytes)

    def ask(i):
        prompt = PROMPTS[i % 12]
        if i % 5 == 0:
            next(model.stream(prompt, **FREE))  # dropped, and at once sent again
        return ids_of(model.stream(prompt, **FREE)) if i % 2 else model.generate(prompt, **FREE).token_ids

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(96))) == solo * 8
    assert_idle(model)


def test_a_preempted_request_is_computed_again_and_not_sampled_again(toy, solo):
    model = tokenloom.load(toy("llama"), cache_bytes=45_000)
    steps = spy(model)
    assert [c.token_ids for c in model.generate_many([tokenloom.Request(p, seed=1) for p in PROMPTS], **FREE)] == solo
    assert sum(count > 1 for step in steps for _, count in step) > len(PROMPTS)
    assert_idle(model)


def test_decoding_goes_on_beside_a_long_prompt(toy, monkeypatch):
    monkeypatch.setattr(backend, "STEP_TOKENS", 50)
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
    monkeypatch.setattr(backend, "STEP_TOKENS", 16)
    model = tokenloom.load(toy("llama"))
    stream = model.stream(toys.random_ids(600))
    with ThreadPoolExecutor(1) as pool:
        steps = spy(model, lambda batch: batch[0].start == 32 and pool.submit(stream.close).result())
        assert list(stream) == []
    assert len(steps) == 3
    assert_idle(model)


def test_an_unread_stream_neither_slows_nor_starves_others(toy, solo):
    model = tokenloom.load(toy("llama"), cache_bytes=45_000)
    unread = model.stream(PROMPTS[0], **FREE)
    steps = spy(model)
    assert model.generate(PROMPTS[1], **FREE).token_ids == solo[1]
    assert sum(len(step) == 2 for step in steps) == MAX_UNREAD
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
def test_nan_fails_one_request_and_does_not_linger_in_recycled_pages(toy, copy_of, bits):
    folder = copy_of("llama")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][0] = torch.nan
    save_file(tensors, folder / "nan.safetensors")
    model = tokenloom.load(folder / "nan.safetensors", bits=bits, cache_bytes=20_000)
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
    model._engine.wait(lambda: model._engine._driver is None)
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


def test_an_interrupt_in_any_of_the_engines_functions_leaves_it_sound(toy, solo):
    model, generator = tokenloom.load(toy("llama"), cache_bytes=45_000), random.Random(0)

    def interrupt_at(count):
        calls = itertools.count()

        def trace(frame, event, argument):
            name = frame.f_code.co_filename
            if "tokenloom" in name and frame.f_code.co_name != "<genexpr>" and next(calls) == count:
                raise KeyboardInterrupt

        return trace

    for count in generator.sample(range(1, 900), 150):
        bystander = model.stream(PROMPTS[3], **FREE)
        sys.settrace(interrupt_at(count))
        with pytest.raises(KeyboardInterrupt):
            model.generate(PROMPTS[count % 12], **FREE)
        sys.settrace(None)
        try:
            assert ids_of(bystander) == solo[3]
        except tokenloom.GenerationError as error:
            assert "interrupted" in str(error)  # noqa: PT017
        assert model.generate(PROMPTS[count % 12], **FREE).token_ids == solo[count % 12]
        assert_idle(model)


def test_closing_a_model_fails_its_requests_and_frees_it(toy):
    model = tokenloom.load(toy("llama"))
    stream, cpu = model.stream([5], ignore_eos=True), weakref.ref(model._engine._backend)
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
@pytest.mark.parametrize("mid_step", [False, True])
def test_a_forked_child_generates_and_leaves_its_parent_alone(toy, solo, mid_step):
    model = tokenloom.load(toy("llama"), threads=3, cache_bytes=45_000)
    model.generate(PROMPTS[0], **FREE)
    parent, started, resume = os.getpid(), threading.Event(), threading.Event()
    spy(model, lambda batch: os.getpid() == parent and (started.set() or resume.wait()))
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(model.generate, PROMPTS[0], **FREE)
        started.wait()
        if not mid_step:
            resume.set()
            running.result()
        if (child := os.fork()) == 0:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            right = False
            try:
                right = [model.generate(prompt, **FREE).token_ids for prompt in PROMPTS] == solo
                model.close()
            finally:
                os._exit(0 if right else 1)
        status = os.waitpid(child, 0)[1]
        resume.set()
        assert running.result().token_ids == solo[0]
    assert status == 0
