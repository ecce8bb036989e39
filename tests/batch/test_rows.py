"""What a job makes of each kind of input. Every result is compared with the library's for that row alone."""

import csv
import io
import json
import os
import threading
import uuid
from dataclasses import asdict

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import rigged_server
from support.commands import run_command
from support.jobs import PROMPTS, answers, batch, read, record, write_rows

import tokenloom
from tokenloom.batch import lines
from tokenloom.batch.inputs import JobInput
from tokenloom.batch.row_parser import RowParser
from tokenloom.batch.runner import RunnerConfig
from tokenloom.batch.spec import JobSpec

HI = [{"role": "user", "content": "Hi"}]
CHAT = json.dumps(HI)


@pytest.fixture
def run(toy, tmp_path, capsys):
    """The status, the results and standard error, for a file with this content. It is raw unless told."""

    def run(name, content, *flags, raw=True):
        source, output = tmp_path / name, tmp_path / "out.jsonl"
        if isinstance(content, list):
            write_rows(source, content)
        elif content is not None:
            source.write_bytes(content.encode() if isinstance(content, str) else content)
        output.unlink(missing_ok=True)
        raw = raw and not {"--chat", "--system"}.intersection(flags)
        status = batch(toy("llama"), source, output, "--max-tokens", 5, *["--raw"] * raw, *flags)
        return status, answers(output) if output.exists() else None, capsys.readouterr().err

    return run


@pytest.fixture
def clean(gentle):
    return [record(i, gentle.generate(prompt, max_tokens=5, seed=i)) for i, prompt in enumerate(PROMPTS)]


def table_in(folder, parser):
    return JobInput(JobSpec(RunnerConfig("model", {}, {}), parser, str(folder / "in.csv"), "out"), folder, True)


def as_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows(rows)
    return text.getvalue()


TABLE = [["topic", "prompt"], *(["a b", prompt] for prompt in PROMPTS)]
CLEAN = {
    "in.jsonl": "".join(json.dumps({"prompt": prompt}, ensure_ascii=False) + "\n" for prompt in PROMPTS),
    "in.csv": as_csv(TABLE),
    "in.txt": "".join(prompt + "\n" for prompt in PROMPTS),
}
SAVED = {
    "as it is": str.encode,
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 with no mark": lambda text: text.encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n \n" + text.replace("\n", "\n\n\t\n")).encode(),
    "no last newline": lambda text: text[:-1].encode(),
    "joined, each with a BOM": lambda text: "".join("\ufeff" + line for line in text.splitlines(True)).encode(),
}


@pytest.mark.parametrize("name", CLEAN)
def test_files_as_people_save_them(run, clean, name):
    for way, save in SAVED.items():
        assert run(name, save(CLEAN[name]))[:2] == (0, clean), way


@pytest.mark.parametrize(
    "text",
    [
        as_csv(TABLE, delimiter=";"),
        as_csv(TABLE, delimiter="\t"),
        as_csv(TABLE, delimiter="|", quoting=csv.QUOTE_ALL),
        "sep=;\n" + as_csv(TABLE, delimiter=";"),
        as_csv([["TOPIC", " Prompt "], *TABLE[1:]]),
        "Prompts for March, second try\n,\n" + as_csv(TABLE),
        "Prompt\n\n" + as_csv(TABLE, delimiter=";"),
        as_csv([[*row, "", ""] for row in TABLE]) + ",,,\n",
        as_csv([["", *TABLE[0]], *([n, *row] for n, row in enumerate(TABLE[1:]))]),
        as_csv(TABLE[:3]) + as_csv([TABLE[0], *TABLE[3:]]),
        as_csv(TABLE, quoting=csv.QUOTE_ALL).replace('b","', 'b", "').replace('c","', 'c", "'),
        as_csv([row[1:] for row in TABLE]),
        "prompt\n" + CLEAN["in.txt"],
        "Export, March\n" + as_csv(TABLE),
        "Export,\nAuthor,Al\n\n" + as_csv(TABLE),
        as_csv([["Topic\n(optional)", "prompt"], *TABLE[1:]]),
        as_csv([["prompt", "Topic\n(optional)"], *(row[::-1] for row in TABLE[1:])], delimiter=";"),
        as_csv([TABLE[0], ["prompt", PROMPTS[0]], *TABLE[2:]]),
    ],
    ids=lambda text: repr(text[:24]),
)
def test_tables_as_spreadsheets_save_them(run, clean, text):
    assert run("in.csv", text)[:2] == (0, clean)


@given(
    st.lists(st.text(st.sampled_from('ab ,;"\t|\né'), min_size=1).filter(str.strip), min_size=1, max_size=6),
    st.sampled_from(",;\t|"),
    st.booleans(),
)
def test_any_table_that_python_writes_is_read_back(tmp_path, prompts, delimiter, with_ids):
    rows = [["id", "prompt"], *enumerate(prompts)] if with_ids else [["prompt"], *([each] for each in prompts)]
    (tmp_path / "in.csv").write_text(as_csv(rows, delimiter=delimiter))
    source = table_in(tmp_path, RowParser())
    assert [row.prompt for row in source.rows()] == prompts
    source.close()


@pytest.mark.parametrize(
    ("text", "column", "rows"),
    [
        ("word\nWord\nHello\n", "word", [("Word", {}), ("Hello", {})]),
        ('prompt,"City, country"\n Hi,x\n', None, [(" Hi", {})]),
        ('prompt,"Max\ntokens"\nHi,1\n', None, [("Hi", {"max_tokens": 1})]),
        ("prompt,max_tokens\nHi, \n", None, [("Hi", {})]),
        (
            'prompt;stop\na;[ "x" ]\nb;[]\nc;[END]',
            None,
            [("a", {"stop": ["x"]}), ("b", {"stop": []}), ("c", {"stop": "[END]"})],
        ),
        (as_csv([["chat"], *[[CHAT]] * 2, ["[5, 6]"]]), "chat", [(HI, {}), (HI, {}), ("[5, 6]", {})]),
        (as_csv([["review"], [CHAT], ["Good"]]), "review", [(CHAT, {}), ("Good", {})]),
        (as_csv([["review"], [CHAT]]), "review", [(CHAT, {})]),
        (as_csv([["prompt"], [CHAT], [CHAT]]), None, [(CHAT, {}), (CHAT, {})]),
    ],
)
def test_cells_that_could_be_misread(tmp_path, text, column, rows):
    (tmp_path / "in.csv").write_text(text)
    source = table_in(tmp_path, RowParser(column, row_options=("max_tokens", "stop")))
    assert [(row.prompt, row.options) for row in source.rows()] == rows
    source.close()


def test_cells_that_cannot_be_trusted():
    for cells, cause in [
        ({"stop": "['x']"}, "stop is not valid JSON"),
        ({"id": float(1234567890123456789)}, "every digit"),
        ({"json_schema": {"const": None}}, "must be JSON text"),
    ]:
        assert (
            cause
            in RowParser(row_options=("stop", "json_schema")).parse(0, 1, {"prompt": "Hi", **cells}, cells=True).error
        )
    assert RowParser().parse(0, 1, {"prompt": "Hi", "id": uuid.UUID(int=1)}, cells=True).id == str(uuid.UUID(int=1))


def test_skipping_a_title_is_mentioned(run):
    assert "header is on line 3" in run("in.csv", "Title\n\nprompt\nHi")[2]
    assert "header is on" not in run("in.csv", "\nprompt\nHi")[2]


def test_rows_have_their_own_ids_options_and_seeds(run, gentle):
    rows = [
        {"ID": "a", "Prompt": "Hi", "temperature": 0, "max_tokens": 9.0},
        {"id": 7, "messages": HI, "seed": 99, "prompt": None},
        {"prompt": [5, 6, 7], "regex": "[a-f]{3}", "top_k": None},
        {"prompt": "Hi", "system": "Be brief"},
    ]
    shared = {"max_tokens": 5, "top_k": 30}
    expected = [
        record("a", gentle.generate("Hi", temperature=0, max_tokens=9, seed=10)),
        record(7, gentle.generate(HI, seed=99, **shared)),
        record(2, gentle.generate([5, 6, 7], regex="[a-f]{3}", seed=12, **shared)),
        record(3, gentle.generate([{"role": "system", "content": "Be brief"}, *HI], seed=13, **shared)),
    ]
    assert run("in.jsonl", rows, "--seed", 10, "--top-k", 30)[:2] == (0, expected)


def test_probabilities(run, gentle):
    (result,) = run("in.txt", "Hi", "--logprobs", 2)[1]
    tokens = gentle.generate("Hi", max_tokens=5, seed=0, logprobs=2).tokens
    assert [(t["id"], bytes(t["bytes"]), t["logprob"], t["top"][1]["logprob"]) for t in result["tokens"]] == [
        (t.id, t.bytes, t.logprob, t.top[1].logprob) for t in tokens
    ]


def test_chat_and_system(run, gentle):
    brief, own = {"role": "system", "content": "Be brief"}, {"role": "system", "content": "Be long"}
    rows = [{"prompt": "Hi"}, {"messages": HI}, {"messages": [own, *HI]}]
    for flags, chats in ((["--chat"], [HI, HI]), (["--system", "Be brief"], [[brief, *HI]] * 2)):
        expected = gentle.generate_many([*chats, [own, *HI]], max_tokens=5, seed=0)
        assert run("in.jsonl", rows, *flags)[1] == [record(i, each) for i, each in enumerate(expected)]


def test_a_text_is_sent_as_generate_sends_it(run, toy, model, gentle, tmp_path, capsys):
    request = {"custom_id": "r", "method": "POST", "url": "/v1/completions", "body": {"prompt": "Hi"}}
    status, results, err = run("in.jsonl", [{"prompt": "Hi"}, {"prompt": [5, 6]}, request], raw=False)
    assert (status, "Warning" in err) == (0, False)
    assert results == [
        record(0, gentle.generate(HI, max_tokens=5, seed=0)),
        record(1, gentle.generate([5, 6], max_tokens=5, seed=1)),
        record("r", model.generate("Hi", max_tokens=5, seed=2)),
    ]
    assert batch(toy("llama"), tmp_path / "in.jsonl", tmp_path / "out.jsonl", "--max-tokens", 5, "--chat") == 2
    (tmp_path / "in.txt").write_text("Hi")
    for index, flags in enumerate([[], ["--chat-template", "Say {{ messages[0].content }}"]]):
        flags += ["--max-tokens", 20]
        assert batch(toy("gpt2"), tmp_path / "in.txt", tmp_path / f"{index}.jsonl", *flags) == 0
        assert run_command(["generate", toy("gpt2"), "Hi", "--seed", 0, "--json", *flags]) == 0
        assert read(tmp_path / f"{index}.jsonl")[0]["token_ids"] == json.loads(capsys.readouterr().out)["token_ids"]


def test_a_seed_of_minus_one_is_unset(run):
    request = {"custom_id": "r", "method": "POST", "url": "/v1/completions", "body": {"prompt": "Hi", "seed": -1}}
    rows = [{"prompt": "Hi", "seed": -1}, request, {"prompt": "Hi", "seed": -2}]
    for flags, first in (([], 0), (["--seed", -1], 0), (["--seed", 7], 7)):
        assert [each["seed"] for each in run("in.jsonl", rows, *flags)[1]] == [first, first + 1, 2**64 - 2]
    assert [each["seed"] for each in run("in.csv", "prompt,seed\na,-1\nb,-1", "--row-options", "seed")[1]] == [0, 1]


def test_columns_are_data_unless_they_are_named(run, gentle):
    fields = {"text": "Hi", "Temperature": "38.5", "Stop": "o", "System": "Linux", "seed": "9", "regex": "x"}
    flags = "--column", "text", "--temperature", 0, "--regex", "good|bad"
    options = {"max_tokens": 5, "temperature": 0, "regex": "good|bad", "seed": 0}
    for name, content in (("in.csv", as_csv([fields, fields.values()])), ("in.jsonl", [fields])):
        assert run(name, content, *flags)[:2] == (0, [record(0, gentle.generate("Hi", **options))])
        with_system = gentle.generate([{"role": "system", "content": "Linux"}, *HI], **options)
        assert run(name, content, *flags, "--row-options", "System")[1] == [record(0, with_system)]
    _, results, err = run("in.csv", "prompt,Stop,Max Tokens\nHi,e,1")
    assert results == [record(0, gentle.generate("Hi", max_tokens=5, seed=0))]
    assert "--row-options stop,max_tokens" in err


def test_only_a_raw_row_spells_control_tokens(run, gentle):
    text, table = "a</s>b", "prompt,parse_special_tokens\na</s>b,true"
    assert run("in.csv", table)[1] == [record(0, gentle.generate(text, max_tokens=5, seed=0))]
    literal = gentle.generate([{"role": "user", "content": text}], max_tokens=5, seed=0, parse_special_tokens=False)
    assert run("in.csv", table, raw=False)[1] == [record(0, literal)]


def test_a_tables_columns(run, gentle):
    text = 'ID;Question;Max Tokens;temperature;stop;ignore_eos;label\n007;Hi;3.0;0,5;12;TRUE;x\n;"Two\r\nlines";;;;;y\n'
    status, results, err = run(
        "in.csv", text, "--column", "question", "--row-options", "max-tokens,temperature,stop,ignore_eos"
    )
    assert results == [
        record("007", gentle.generate("Hi", max_tokens=3, temperature=0.5, stop="12", ignore_eos=True, seed=0)),
        record(1, gentle.generate("Two\nlines", max_tokens=5, seed=1)),
    ]
    assert status == 0
    assert "Left alone: label." in err
    chats = as_csv([["messages"], [json.dumps(HI)]])
    assert run("in.csv", chats)[1] == [record(0, gentle.generate(HI, max_tokens=5, seed=0))]
    rows = [{"text": "Hi", "label": 1, "max_tokens": 2}]
    results = run("in.jsonl", rows, "--column", "text", "--row-options", "max_tokens")[1]
    assert results == [record(0, gentle.generate("Hi", max_tokens=2, seed=0))]


def test_openai_requests(run, model):
    def request(url, **body):
        return {"custom_id": url[4:], "method": "POST", "url": url, "body": {"model": "gpt-4o-mini", **body}}

    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "boolean"}}}
    rows = [
        request("/v1/chat/completions", messages=HI, max_completion_tokens=9, response_format=schema),
        request("/v1/completions", prompt="Hi", temperature=0),
        request("/v1/responses", input="Hi", max_output_tokens=3),
        request("/v1/chat/completions", messages=HI, n=2),
        request("/v1/completions", prompt=["a", "b"]),
        request("/v1/embeddings", input="Hi"),
        {"prompt": "A row of our own keeps the results in our format"},
    ]
    status, results, _ = run("in.jsonl", rows)
    assert results[:3] == [
        record("chat/completions", model.generate(HI, max_tokens=9, json_schema={"type": "boolean"}, seed=0)),
        record("completions", model.generate("Hi", max_tokens=5, temperature=0, seed=1)),
        record("responses", model.generate(HI, max_tokens=3, seed=2)),
    ]
    assert [each["error"].split()[:2] for each in results[3:6]] == [
        ["body.n", "is"],
        ["body.prompt", "must"],
        ["url", "must"],
    ]
    assert (status, results[5]["id"]) == (1, "embeddings")
    brief = model.generate([{"role": "system", "content": "Be brief"}, *HI], max_tokens=3, seed=0)
    assert run("in.jsonl", rows[2::4], "--system", "Be brief")[1][0] == record("responses", brief)


BAD_LINES = {
    b'{"prompt": "Hi"': "not valid JSON",
    b'"Hi"': "must be a JSON object",
    b"{}": "has no prompt",
    b'{"prompt": ""}': "prompt is empty",
    b'{"prompt": 5}': "prompt",
    b'{"prompt": "\\ud800"}': "lone surrogate",
    b'{"prompt": "Hi", "messages": []}': "both prompt and messages",
    b'{"messages": "Hi"}': "messages must be a list",
    b'{"prompt": "Hi", "max_token": 3}': "Did you mean 'max_tokens'",
    b'{"prompt": "Hi", "label": 3}': "--column",
    b'{"prompt": "Hi", "\\ud800": 3}': "Unknown option",
    b'{"prompt": "Hi", "temperature": -1}': "temperature must be",
    b'{"prompt": "Hi", "temperature": NaN}': "not a JSON number",
    b'{"prompt": "Hi", "regex": "("}': "regex",
    b'{"prompt": "Hi", "id": [1]}': "id must be",
    b'{"prompt": "' + b"a b " * 900 + b'"}': "context window is 700",
    b'{"prompt": "a\0"}': "zero byte",
    b"[" * 5000: "nested more than 64",
    b"x" * 9000: "over the limit of 8,000",
}


def test_a_bad_row_gets_an_error_and_the_job_goes_on(run, gentle, monkeypatch):
    monkeypatch.setattr(lines, "MAX_ROW_CHARACTERS", 8000)
    good = b'{"prompt": "Hi"}'
    status, results, err = run("in.jsonl", b"\n\n".join([good, *BAD_LINES, good]))
    for index, (result, cause) in enumerate(zip(results[1:-1], BAD_LINES.values(), strict=True), 1):
        assert (result["id"], result["line"], sorted(result)) == (index, 2 * index + 1, ["error", "id", "line"])
        assert cause in result["error"]
    last = len(BAD_LINES) + 1
    assert results[-1] == record(last, gentle.generate("Hi", max_tokens=5, seed=last))
    assert status == 1
    assert f"2 answered, {len(BAD_LINES)} failed." in err
    assert "first failure is at line 3: The row is not valid JSON" in err


@pytest.mark.parametrize(
    ("encoding", "prompts", "line"), [("windows-1252", ["Tea", "Café: £5"], 3), ("gbk", ["学习", "你好"], 3)]
)
def test_a_file_in_a_code_page_is_refused_whole_until_that_is_named(run, gentle, encoding, prompts, line):
    """In GBK, 学习 is also valid UTF-8, for ѧϰ."""
    answers = [record(i, gentle.generate(prompt, max_tokens=5, seed=i)) for i, prompt in enumerate(prompts)]
    objects = [json.dumps({"prompt": prompt}, ensure_ascii=False) for prompt in prompts]
    for name, rows in (("in.csv", ["prompt", *prompts]), ("in.txt", ["", *prompts]), ("in.jsonl", ["", *objects])):
        data = "\r\n".join(rows).encode(encoding)
        status, results, err = run(name, data)
        assert (status, results) == (2, None)
        assert f"not UTF-8 at line {line}. Name its encoding, such as --encoding windows-1252" in err
        assert run(name, data, "--encoding", encoding)[:2] == (0, answers)
    assert "at line 20001" in run("in.txt", b"Hi\n" * 20_000 + prompts[1].encode(encoding))[2]


def test_a_huge_row_fails_alone(run):
    for name, content in (("in.txt", "{}"), ("in.csv", "prompt\n{}")):
        results = run(name, content.format("Hi\n" + "a b " * 1_000_000 + "\nHi"))[1]
        assert ["error" in each for each in results] == [False, True, False]
        assert len(results[1]["error"]) < 300


def test_a_stray_quote_or_delimiter_spoils_only_its_row(run):
    text = (
        'id,prompt,seed\na,"Never closed,1\nb,Fine,1\nc,Two, parts,1\nd,"Quoted" and more,1\ne,Hi,"1,000"\nf,"Fine",1\n'
    )
    status, results, _ = run("in.csv", text, "--row-options", "seed")
    assert [(each["id"], each.get("line")) for each in results] == [
        ("a", 2),
        ("b", None),
        ("c", 4),
        ("d", 5),
        ("e", 6),
        ("f", None),
    ]
    assert "4 cells and the header has 3" in results[2]["error"]
    assert status == 1


@pytest.mark.parametrize(
    ("name", "content", "flags", "cause"),
    [
        ("in.jsonl", None, [], "does not exist"),
        ("in.jsonl", "\n \n", [], "has no rows"),
        ("in.csv", "prompt\n", [], "has no rows"),
        ("in.json", json.dumps({"prompt": "Hi"}, indent=1), [], "one JSON document"),
        ("in.csv", "A title\nid,question\n1,Hi\n", [], "only 'id', 'question'. Name the one"),
        ("in.csv", "Export, prompt, March\nid,prompt\n1,Hi\n", [], "could be the header"),
        ("in.csv", "id,kind,text\n1,other,a\n2,prompt,b\n3,other,c\n", [], "line 1 or line 3 could be the header"),
        ("in.txt", "Title\nid|prompt\n1|Hi\n", [], "--format csv"),
        ("in.txt", '{"question": "Hi"}', [], "--format jsonl"),
        ("in.txt", '[{"prompt": "Hi"}]', [], "--format jsonl"),
        ("in.txt", '{"question": "Hi"}', ["--column", "text"], "no field named 'text', only 'question'"),
        ("in.jsonl", [{"title": "A", "body": "Hi"}], [], "only 'title', 'body'"),
        ("in.txt", "Hi", ["--regex", "("], "unclosed group"),
        ("in.txt", "Hi", ["--json-schema", '{"type": "strng"}'], "strng"),
        ("in.txt", "Hi", ["--template-args", '{"a": 1}'], "Give --chat"),
        ("in.txt", "Hi", ["--row-options", "seed"], "plain lines have none"),
        ("in.csv", "prompt\nHi", ["--row-options", "seed"], "no such column, only 'prompt'"),
        ("in.csv", "prompt\nHi", ["--row-options", "max_token"], "Did you mean 'max_tokens'"),
        ("in.csv", "Hi\nHello, you\nBye\n", [], "only 'Hi'"),
        ("in.txt", "id,question\n1,Hi\n", [], "--format csv"),
        ("in.jsonl", [{"id": 1, "text": "Hi"}], [], "no field named 'prompt', only 'id', 'text'"),
        ("in.csv", "prompt,Prompt\na,b\n", [], "Two columns"),
        ("in.txt", '{"prompt": "Hi"}', [], "--format jsonl"),
        ("in.txt", "id\tprompt\n1\tHi\n", [], "--format csv"),
        ("in.txt", "Hi", ["--format", "lines", "--column", "a"], "plain lines have none"),
        ("in.csv", b"PK\x03\x04\x14\0\0\0\x08\0 and so on", [], "not text"),
        ("in.txt", "Hi\n".encode("utf-16")[:-1], [], "cut off"),
        ("in.txt", "Привет\n".encode("utf-16-le"), [], "--encoding utf-16-le"),
        ("in.txt", "你好\r\n你好\r\n".encode("utf-16-le"), [], "--encoding utf-16-le"),
        ("in.txt", "一个问题\n你好\n".encode("utf-16-le"), [], "--encoding utf-16-le"),
        ("in.parquet", b"PAR1 and no more", [], "cannot be read as Parquet"),
        ("in.txt", "Hi", ["--temperature", -1], "--temperature must be"),
        ("in.txt", "Hi", ["--min-tokens", 6], "is more than"),
        ("in.txt", "Hi", ["--workers", 2], "is for --ray"),
        ("in.txt", "Hi", ["--raw", "--system", "a"], "--raw leaves it out"),
        ("in.txt", "Hi", ["--ray", "ray://127.0.0.1:1"], "HOST:PORT"),
    ],
)
def test_what_would_spoil_every_row_is_refused_first(run, tmp_path, name, content, flags, cause):
    status, results, err = run(name, content, *flags)
    assert (status, results) == (2, None)
    assert cause in err
    assert not (tmp_path / "out.jsonl.job").exists()


def test_a_pipe(run, clean, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    writer = threading.Thread(target=(tmp_path / "pipe").write_text, args=[CLEAN["in.jsonl"]])
    writer.start()
    assert run("pipe", None)[:2] == (0, clean)
    writer.join()


def test_a_result_is_always_one_line_that_cannot_command_a_terminal(run, tmp_path):
    id = "a\u2028b\x85c\x1b[2J\x9b ☃"
    assert run("in.jsonl", [{"id": id, "prompt": "Hi"}])[1][0]["id"] == id
    assert "a\\u2028b\\u0085c\\u001b[2J\\u009b ☃" in (tmp_path / "out.jsonl").read_text()


def test_a_reply_that_only_this_machines_cache_would_cut_is_an_error(run, toy):
    rows = [{"prompt": "Hi", "max_tokens": count, "ignore_eos": True} for count in (400, 4)]
    cut, whole = run("in.jsonl", rows, "--cache-bytes", "8KB")[1]
    assert "filled the cache" in cut["error"]
    assert whole["finish_reason"] == "length"
    (long,) = run("in.jsonl", [rows[0] | {"max_tokens": 900}])[1]
    assert sum(long["usage"].values()) == tokenloom.load(toy("llama")).info.context_length


def test_a_constrained_reply_that_is_cut_is_a_failed_row_with_its_text(run, gentle, toy, tmp_path, capsys):
    rows = [
        {"prompt": "Hi", "regex": "[0-9]{40}"},
        {"prompt": "Hi", "regex": "ab"},
        {"prompt": "Hi", "ignore_eos": True},
        {"messages": HI, "tools": [{"name": "f"}], "tool_choice": "required", "max_tokens": 1},
    ]
    status, results, err = run("in.jsonl", rows, "--context-length", 2000)
    assert (status, ["error" in each for each in results]) == (1, [True, False, False, True])
    error = "The reply was cut before it was complete: it reached max-tokens (5)"
    cut = gentle.generate("Hi", regex="[0-9]{40}", max_tokens=5, seed=0)
    assert results[0] == record(0, cut) | {"line": 1, "error": error}
    summary = "2 answered, 2 failed. 3 replies were cut short."
    assert summary in err
    flags = "--max-tokens", 5, "--raw", "--context-length", 2000
    assert batch(toy("llama"), tmp_path / "in.jsonl", tmp_path / "out.jsonl", *flags) == 1
    assert f"{summary} There was nothing left to do" in capsys.readouterr().err


def test_json_that_a_stop_string_cuts_is_a_failed_row(run):
    rows = [{"prompt": "Hi", "json_schema": {"const": "a,b"}, "stop": stop, "max_tokens": 200} for stop in ",;"]
    status, (cut, whole), _ = run("in.jsonl", rows)
    assert (status, cut["text"].strip(), json.loads(whole["text"]), "error" in whole) == (1, '"a', "a,b", False)
    assert cut["error"] == "The reply was cut before it was complete: it reached the stop string ','"


def test_a_lone_cell_that_spells_a_chat_is_text(run, gentle):
    _, results, err = run("in.csv", as_csv([["review"], [CHAT]]), "--column", "review")
    assert results == [record(0, gentle.generate(CHAT, max_tokens=5, seed=0))]
    assert "are read as text. For chats, name the column messages" in err


def test_a_malformed_call_is_stored_as_the_library_returns_it(run, gentle, monkeypatch):
    rigged_server.rig(monkeypatch.setattr)
    say = '<tool_call>\n{"name": "f", "arguments": {"a": }}\n</tool_call>'
    options = {"tools": [{"name": "f"}], "template_args": {"say": say}, "max_tokens": 90}
    expected = gentle.generate(HI, seed=0, **options)
    assert (expected.finish_reason, expected.cut_by) == ("length", None)
    status, (result,), _ = run("in.jsonl", [{"messages": HI, **options}])
    assert (status, result) == (0, record(0, expected) | {"tool_calls": [asdict(expected.tool_calls[0])]})


def test_parquet_in_and_out(run, toy, gentle, tmp_path):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    named = [{"role": "user", "content": "Hi", "name": "Al"}]
    (tmp_path / "parts").mkdir()
    pq.write_table(
        pa.table({"id": [5, 6], "messages": [HI, named], "max_tokens": [2.0, None]}), tmp_path / "parts/a.parquet"
    )
    pq.write_table(pa.table({"Prompt": ["Hi", None], "other": [b"\0", b""]}), tmp_path / "parts/b.parquet")
    expected = [
        record(5, gentle.generate(HI, max_tokens=2, seed=0)),
        record(6, gentle.generate(named, max_tokens=5, seed=1)),
        record(2, gentle.generate("Hi", max_tokens=5, seed=2)),
        {"id": 3, "line": 4, "error": "The row has no prompt"},
    ]
    own = "--row-options", "max_tokens"
    assert run("parts", None, *own)[1] == expected
    assert run("parts/a.parquet", None, *own)[1] == expected[:2]

    arguments = toy("llama"), tmp_path / "parts", tmp_path / "out.parquet", "--max-tokens", 5, "--logprobs", 1
    arguments += ("--raw", *own)
    assert batch(*arguments) == 1
    rows = pq.read_table(tmp_path / "out.parquet").to_pylist()
    assert [{k: v for k, v in row.items() if v is not None and k != "tokens"} for row in rows] == [
        each | {"line": line} for line, each in enumerate(expected, 1)
    ]
    first = gentle.generate(HI, max_tokens=2, seed=0, logprobs=1).tokens[0]
    assert rows[0]["tokens"][0]["top"][0]["logprob"] == first.top[0].logprob
    (tmp_path / "out.parquet").write_text("Edited since")
    assert batch(*arguments) == 1
    assert (tmp_path / "out.parquet").read_text() == "Edited since"
    (tmp_path / "out.parquet").unlink()
    assert batch(*arguments) == 1
    (tmp_path / "out.parquet.jsonl").unlink()
    assert batch(*arguments) == 2
    assert batch(*arguments, "--force") == 1
    assert pq.read_table(tmp_path / "out.parquet").to_pylist() == rows
    assert batch(toy("llama"), tmp_path / "parts", tmp_path / "parts/out.parquet") == 2
    (tmp_path / "parts/c.parquet").write_text("Damaged")
    assert "c.parquet cannot be read as Parquet" in run("parts", None)[2]
