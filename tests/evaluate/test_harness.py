"""The lm-evaluation-harness model, against the harness's own Transformers model. Needs the [eval] extra."""

import json
import os
import random
import subprocess
import sys

import pytest
from support import toys
from support.steps import engine_of

import tokenloom

pytest.importorskip("lm_eval")

from lm_eval import simple_evaluate
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from tokenloom.evaluate.harness import TokenloomLM

pytestmark = pytest.mark.filterwarnings("ignore:Some contexts lose")

LONG = " ".join(toys.CORPUS * 5)
CONTEXTS = ["Hello", "Hello world, the ", "A loom weaves\n", "<s>The user", toys.CORPUS[1], LONG]
TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_text": "{{context}}",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    },
    "rolling": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{context}}",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
    "written": {
        "output_type": "generate_until",
        "doc_to_text": "{{context}}",
        "doc_to_target": "{{choices[0]}}",
        "generation_kwargs": {"until": ["e", "\n\n"], "max_gen_toks": 12, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def requests(*arguments):
    return [Instance("loglikelihood", {}, each, index) for index, each in enumerate(arguments)]


def both(folder, **options):
    theirs = HFLM(str(folder), dtype="float32", device="cpu", **options)
    theirs.tokenizer.clean_up_tokenization_spaces = False
    return TokenloomLM(folder, precision="exact", **options), theirs


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    choices = ["world", "quick brown fox", "cloth; the shuttle"]
    rows = [{"context": text, "choices": choices, "answer": index % 3} for index, text in enumerate(CONTEXTS)]
    (folder / "data.json").write_text(json.dumps(rows))
    files = {"data_files": {"test": str(folder / "data.json")}, "cache_dir": str(folder / "cache")}
    for name, task in TASKS.items():
        source = {"task": name, "dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
        (folder / f"{name}.yaml").write_text(json.dumps(source | task))
    return folder


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)


def evaluate(lm, tasks, **options):
    manager = TaskManager(include_path=str(tasks), include_defaults=False)
    return simple_evaluate(lm, tasks=list(TASKS), task_manager=manager, bootstrap_iters=0, **options)


def answers(run, task):
    return [answer for sample in run["samples"][task] for (answer,) in sample["resps"]]


@pytest.mark.parametrize(
    ("name", "options", "chat"),
    [
        ("gpt2", {}, False),
        ("llama", {"max_length": 48}, False),
        ("llama", {"add_bos_token": False}, False),
        ("llama", {}, True),
    ],
)
def test_tasks_agree_with_transformers(toy, tasks, name, options, chat):
    ours, theirs = (evaluate(lm, tasks, apply_chat_template=chat) for lm in both(toy(name), **options))
    assert answers(ours, "choice") == [(pytest.approx(p, abs=2e-3), top) for p, top in answers(theirs, "choice")]
    assert answers(ours, "rolling") == pytest.approx(answers(theirs, "rolling"), rel=1e-5)
    assert answers(ours, "written") == answers(theirs, "written")
    assert any(answers(ours, "written"))
    assert ours["results"]["choice"]["acc,none"] == theirs["results"]["choice"]["acc,none"]


def test_boundaries_greedy_answers_and_a_full_window(toy):
    ours, theirs = both(toy("gpt2"))
    assert len(ours.tok_encode(LONG)) > ours.max_length == 320
    asked = requests(("", "Hello world"), ("Hello ", "world"), ("Hello", " world"), ("the qu", "ick brown"))
    asked += requests((LONG, " fox"))
    found = ours.loglikelihood(asked)
    assert found == [(pytest.approx(p, abs=2e-3), top) for p, top in theirs.loglikelihood(asked)]
    assert found[1] == found[2]
    ids = toys.random_ids(9)
    best = int(toys.oracle_logits(toy("gpt2"), ids)[-1].argmax())
    flags = ours._loglikelihood_tokens([(("a", "b"), ids, [best]), (("a", "c"), ids, [best ^ 1])])
    assert [top for _, top in flags] == [True, False]


def test_an_open_ended_chat(toy):
    ours, theirs = both(toy("llama"))
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "The answer is"}]
    assert ours.apply_chat_template(chat, False) == theirs.apply_chat_template(chat, False)
    assert ours.tokenizer_name != TokenloomLM(toy("llama"), chat_template="{{ messages }}").tokenizer_name


def test_shared_prefixes_are_computed_once_in_few_steps(model, monkeypatch):
    steps, backend = [], engine_of(model).backend
    step = backend.step
    monkeypatch.setattr(backend, "step", lambda batch: steps.append(sum(work.count for work in batch)) or step(batch))
    examples = toys.random_ids(320)
    asked = [
        (("", ""), examples + toys.random_ids(27, seed=1 + question), [10 + choice, 20, 30])
        for choice in range(4)
        for question in range(10)
    ]
    TokenloomLM(model)._loglikelihood_tokens(asked)
    assert sum(steps) <= 320 + 10 * 26 + 40 * 3
    assert len(steps) <= 4


def test_sampling_follows_the_harness_seed_and_repeats_differ(model):
    lm, runs = TokenloomLM(model), []
    for _ in range(2):
        random.seed(0)
        runs.append(lm.generate_until(requests(*[("Hello", {"temperature": 1.0, "max_gen_toks": 9})] * 2)))
    assert runs[0] == runs[1]
    assert runs[0][0] != runs[0][1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda lm: TokenloomLM(), "pretrained=MODEL"),
        (lambda lm: TokenloomLM(lm._model, bits=4), "already loaded"),
        (lambda lm: TokenloomLM(lm._model, max_length=321), "max_length must be"),
        (lambda lm: TokenloomLM("x", trust_remote_code=True), "Unknown option"),
        (lambda lm: lm.loglikelihood(requests(("Hello", ""))), "adds 0 tokens"),
        (lambda lm: lm.loglikelihood(requests(("Hello", LONG))), "only 1 to 320"),
        (lambda lm: lm.generate_until(requests(("Hello", {"max_gen_toks": 320}))), "no room"),
        (lambda lm: lm.generate_until(requests(("Hello", {"num_beams": 2}))), "no beam search"),
        (lambda lm: lm.generate_until(requests(("Hello", {"typical_p": 0.5}))), "Unknown option"),
        (lambda lm: lm.apply_chat_template([{"role": "user", "content": "Hi"}]), "no chat template"),
    ],
)
def test_bad_input(toy, call, message):
    with pytest.raises(tokenloom.ArgumentError, match=message):
        call(TokenloomLM(toy("gpt2")))


def test_the_harness_command(toy, tasks, tmp_path):
    command = [sys.executable, "-m", "tokenloom.evaluate", "--model", "tokenloom", "--tasks", tasks / "rolling.yaml"]
    command += ["--model_args", f"pretrained={toy('llama')},bits=4", "--output_path", tmp_path]
    subprocess.run(command, check=True, env=os.environ | {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""})
    (written,) = tmp_path.rglob("results*.json")
    expected = evaluate(TokenloomLM(toy("llama"), bits=4), tasks)["results"]["rolling"]["bits_per_byte,none"]
    assert json.loads(written.read_text())["results"]["rolling"]["bits_per_byte,none"] == pytest.approx(expected)
