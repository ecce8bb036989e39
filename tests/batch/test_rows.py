"""What a job makes of each kind of input. Every result is compared with the library's for that row alone."""

import csv
import gzip
import io
import json
import os
import threading
import uuid

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.jobs import PROMPTS, batch, read, record, write_rows

import tokenloom
from tokenloom.batch import lines
from tokenloom.batch.inputs import Input
from tokenloom.batch.rows import Reading

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def run(toy, tmp_path, capsys):
    """The status, the results and standard error, for a file with this content."""

    def run(name, content, *flags):
        source, output = tmp_path / name, tmp_path / "out.jsonl"
        if isinstance(content, list):
            write_rows(source, content)
        elif content is not None:
            source.write_bytes(content.encode() if isinstance(content, str) else content)
        output.unlink(missing_ok=True)
        status = batch(toy("llama"), source, output, "--max-tokens", 5, *flags)
        return status, read(output) if output.exists() else None, capsys.readouterr().err

    return run


@pytest.fixture
def clean(model):
    return [record(i, model.generate(prompt, max_tokens=5, seed=i)) for i, prompt in enumerate(PROMPTS)]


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
    source = Input(str(tmp_path / "in.csv"), None, Reading(), tmp_path)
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
        (as_csv([["chat"], [json.dumps(HI)], ["[5, 6]"]]), "chat", [(HI, {}), ("[5, 6]", {})]),
    ],
)
def test_cells_that_could_be_misread(tmp_path, text, column, rows):
    (tmp_path / "in.csv").write_text(text)
    source = Input(str(tmp_path / "in.csv"), None, Reading(column), tmp_path)
    assert [(row.prompt, row.options) for row in source.rows()] == rows
    source.close()


def test_cells_that_cannot_be_trusted():
    for cells, cause in [
        ({"stop": "['x']"}, "stop is not valid JSON"),
        ({"id": float(1234567890123456789)}, "every digit"),
        ({"json_schema": {"const": None}}, "must be JSON text"),
    ]:
        assert cause in Reading().row(0, 1, {"prompt": "Hi", **cells}, cells=True).error
    assert Reading().row(0, 1, {"prompt": "Hi", "id": uuid.UUID(int=1)}, cells=True).id == str(uuid.UUID(int=1))


def test_skipping_a_title_is_mentioned(run):
    assert "header is on line 3" in run("in.csv", "Title\n\nprompt\nHi")[2]
    assert "header is on" not in run("in.csv", "\nprompt\nHi")[2]


def test_rows_have_their_own_ids_options_and_seeds(run, model):
    rows = [
        {"ID": "a", "Prompt": "Hi", "temperature": 0, "max_tokens": 9.0},
        {"id": 7, "messages": HI, "seed": 99, "prompt": None},
        {"prompt": [5, 6, 7], "regex": "[a-f]{3}", "top_k": None},
        {"prompt": "Hi", "system": "Be brief"},
    ]
    shared = {"max_tokens": 5, "top_k": 30}
    expected = [
        record("a", model.generate("Hi", temperature=0, max_tokens=9, seed=10)),
        record(7, model.generate(HI, seed=99, **shared)),
        record(2, model.generate([5, 6, 7], regex="[a-f]{3}", seed=12, **shared)),
        record(3, model.generate([{"role": "system", "content": "Be brief"}, *HI], seed=13, **shared)),
    ]
    assert run("in.jsonl", rows, "--seed", 10, "--top-k", 30)[:2] == (0, expected)


def test_probabilities(run, model):
    (result,) = run("in.txt", "Hi", "--logprobs", 2)[1]
    tokens = model.generate("Hi", max_tokens=5, seed=0, logprobs=2).tokens
    assert [(t["id"], bytes(t["bytes"]), t["logprob"], t["top"][1]["logprob"]) for t in result["tokens"]] == [
        (t.id, t.bytes, t.logprob, t.top[1].logprob) for t in tokens
    ]


def test_chat_and_system(run, model):
    brief, own = {"role": "system", "content": "Be brief"}, {"role": "system", "content": "Be long"}
    rows = [{"prompt": "Hi"}, {"messages": HI}, {"messages": [own, *HI]}]
    for flags, chats in ((["--chat"], [HI, HI]), (["--system", "Be brief"], [[brief, *HI]] * 2)):
        expected = model.generate_many([*chats, [own, *HI]], max_tokens=5, seed=0)
        assert run("in.jsonl", rows, *flags)[1] == [record(i, each) for i, each in enumerate(expected)]
    assert "Give --chat" in run("in.txt", "Hi")[2]
    assert "Give --chat" not in run("in.txt", "Hi", "--raw")[2]


def test_a_tables_columns(run, model):
    text = 'ID;Question;Max Tokens;temperature;stop;ignore_eos;label\n007;Hi;3.0;0,5;12;TRUE;x\n;"Two\r\nlines";;;;;y\n'
    status, results, err = run("in.csv", text, "--column", "question")
    assert results == [
        record("007", model.generate("Hi", max_tokens=3, temperature=0.5, stop="12", ignore_eos=True, seed=0)),
        record(1, model.generate("Two\nlines", max_tokens=5, seed=1)),
    ]
    assert status == 0
    assert "Left alone: label." in err
    chats = as_csv([["messages"], [json.dumps(HI)]])
    assert run("in.csv", chats)[1] == [record(0, model.generate(HI, max_tokens=5, seed=0))]
    rows = [{"text": "Hi", "label": 1, "max_tokens": 2}]
    assert run("in.jsonl", rows, "--column", "text")[1] == [record(0, model.generate("Hi", max_tokens=2, seed=0))]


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
    ]
    status, results, _ = run("in.jsonl", rows)
    assert results[:3] == [
        record("chat/completions", model.generate(HI, max_tokens=9, json_schema={"type": "boolean"}, seed=0)),
        record("completions", model.generate("Hi", max_tokens=5, temperature=0, seed=1)),
        record("responses", model.generate(HI, max_tokens=3, seed=2)),
    ]
    assert [each["error"].split()[:2] for each in results[3:]] == [
        ["body.n", "is"],
        ["body.prompt", "must"],
        ["url", "must"],
    ]
    assert (status, results[5]["id"]) == (1, "embeddings")
    brief = model.generate([{"role": "system", "content": "Be brief"}, *HI], max_tokens=3, seed=0)
    assert run("in.jsonl", rows[2:3], "--system", "Be brief")[1] == [record("responses", brief)]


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
    b'{"prompt": "caf\xe9"}': "not UTF-8",
    b'{"prompt": "' + b"a b " * 900 + b'"}': "context window is 700",
    b'{"prompt": "a\0"}': "zero byte",
    b"[" * 5000: "nested more than 64",
    b"x" * 9000: "over the limit of 8,000",
}


def test_a_bad_row_gets_an_error_and_the_job_goes_on(run, model, monkeypatch):
    monkeypatch.setattr(lines, "MAX_ROW_CHARACTERS", 8000)
    good = b'{"prompt": "Hi"}'
    status, results, err = run("in.jsonl", b"\n\n".join([good, *BAD_LINES, good]))
    for index, (result, cause) in enumerate(zip(results[1:-1], BAD_LINES.values(), strict=True), 1):
        assert (result["id"], result["line"], sorted(result)) == (index, 2 * index + 1, ["error", "id", "line"])
        assert cause in result["error"]
    last = len(BAD_LINES) + 1
    assert results[-1] == record(last, model.generate("Hi", max_tokens=5, seed=last))
    assert status == 1
    assert f"2 answered, {len(BAD_LINES)} failed." in err
    assert "first failure is at line 3: The row is not valid JSON" in err


def test_a_row_in_another_encoding_keeps_its_id(run):
    for name, text in (("in.csv", "prompt,id\ncafé,x\n"), ("in.jsonl", '{"prompt": "café", "id": "x"}')):
        assert run(name, text.encode("cp1252"))[1][0]["id"] == "x"


def test_a_stray_quote_or_delimiter_spoils_only_its_row(run):
    text = (
        'id,prompt,seed\na,"Never closed,1\nb,Fine,1\nc,Two, parts,1\nd,"Quoted" and more,1\ne,Hi,"1,000"\nf,"Fine",1\n'
    )
    status, results, _ = run("in.csv", text)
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
        ("in.json", json.dumps([{"prompt": "Hi"}]), [], "one JSON document"),
        ("in.json", json.dumps([{"prompt": "Hi"}], indent=1), [], "one JSON document"),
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
        ("in.csv", "Hi\nHello, you\nBye\n", [], "only 'Hi'"),
        ("in.txt", "id,question\n1,Hi\n", [], "--format csv"),
        ("in.jsonl", [{"id": 1, "text": "Hi"}], [], "no field named 'prompt', only 'id', 'text'"),
        ("in.jsonl", gzip.compress(b"{}", mtime=0), [], "zcat"),
        ("in.csv", "prompt,Prompt\na,b\n", [], "Two columns"),
        ("in.txt", '{"prompt": "Hi"}', [], "--format jsonl"),
        ("in.txt", "id\tprompt\n1\tHi\n", [], "--format csv"),
        ("in.txt", "Hi", ["--format", "lines", "--column", "a"], "plain lines have none"),
        ("in.xlsx", b"PK\x03\x04\x14\0\0\0\x08\0 and so on", [], "not text"),
        ("in.txt", "Hi\n".encode("utf-16")[:-1], [], "cut off"),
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


def test_parquet_in_and_out(run, toy, model, tmp_path):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    named = [{"role": "user", "content": "Hi", "name": "Al"}]
    (tmp_path / "parts").mkdir()
    pq.write_table(
        pa.table({"id": [5, 6], "messages": [HI, named], "max_tokens": [2.0, None]}), tmp_path / "parts/a.parquet"
    )
    pq.write_table(pa.table({"Prompt": ["Hi", None], "other": [b"\0", b""]}), tmp_path / "parts/b.parquet")
    expected = [
        record(5, model.generate(HI, max_tokens=2, seed=0)),
        record(6, model.generate(named, max_tokens=5, seed=1)),
        record(2, model.generate("Hi", max_tokens=5, seed=2)),
        {"id": 3, "line": 4, "error": "The row has no prompt"},
    ]
    assert run("parts", None)[1] == expected
    assert run("parts/a.parquet", None)[1] == expected[:2]

    arguments = toy("llama"), tmp_path / "parts", tmp_path / "out.parquet", "--max-tokens", 5, "--logprobs", 1
    assert batch(*arguments) == 1
    rows = pq.read_table(tmp_path / "out.parquet").to_pylist()
    assert [{k: v for k, v in row.items() if v is not None and k != "tokens"} for row in rows] == expected
    first = model.generate(HI, max_tokens=2, seed=0, logprobs=1).tokens[0]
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
