"""A spreadsheet in, and the same spreadsheet out. Also the other inputs that must be unpacked first."""

import csv
import datetime
import gzip
import io
import json
import shutil
import signal
import subprocess

import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.jobs import answers, batch, read, start, wait_for_lines, write_rows

import tokenloom
from tokenloom.batch import conversions
from tokenloom.batch.sheets import schema_fields

REVIEWS = (
    "id;Product;Review;Temperature\r\n"
    '007;Café crème;"Très bon;\r\nà refaire";38,5\r\n'
    ";;;\r\n"
    '008;Thé;"He said ""no""\nand left";-1\r\n'
    "\r\n"
    "009;=1+1;£5, too much;\r\n"
)
PROMPTS = ["Café crème: Très bon;\nà refaire", 'Thé: He said "no"\nand left', "=1+1: £5, too much"]
LABEL = "--template", "{product}: {review}", "--encoding", "windows-1252", "--max-tokens", 30
WORDS = "--regex", "(good|bad|so so){2}"


def cells(path, delimiter=","):
    assert path.read_bytes().startswith(b"\xef\xbb\xbf")
    return list(csv.reader(io.StringIO(path.read_bytes().decode("utf-8-sig"), newline=""), delimiter=delimiter))


def expected(gentle, prompts, **options):
    chats = [[{"role": "user", "content": each}] for each in prompts]
    return gentle.generate_many(chats, seed=0, max_tokens=30, **options)


@pytest.fixture
def reviews(tmp_path):
    (path := tmp_path / "reviews.csv").write_bytes(REVIEWS.encode("windows-1252"))
    return path


@pytest.fixture
def run(toy, tmp_path):
    def run(source, *flags, status=0, output="out.csv"):
        assert batch(toy("llama"), source, tmp_path / output, *flags) == status
        return tmp_path / output

    return run


def test_a_windows_file_is_labelled_in_one_command(run, reviews, gentle):
    output, replies = run(reviews, *LABEL, *WORDS), expected(gentle, PROMPTS, regex=WORDS[1])
    first, second, third = (each.text for each in replies)
    rows = list(csv.reader(io.StringIO(REVIEWS, newline=""), delimiter=";"))
    assert cells(output, ";") == [
        row + more for row, more in zip(rows, [["text"], [first], [""], [second], [], [third]], strict=True)
    ]
    assert reviews.read_bytes() == REVIEWS.encode("windows-1252")

    given, found = (
        pd.read_csv(reviews, sep=";", dtype=str, encoding="windows-1252"),
        pd.read_csv(output, sep=";", dtype=str),
    )
    pd.testing.assert_frame_equal(found[given.columns], given)
    results = read(output.with_name("out.csv.jsonl"))
    assert [each["usage"]["prompt_tokens"] for each in results] == [each.usage.prompt_tokens for each in replies]
    assert [(each["id"], each["line"], each["row"]) for each in results] == [
        ("007", 2, 2),
        ("008", 5, 4),
        ("009", 8, 6),
    ]


def saying(path, *texts):
    """A table whose rows can each be answered in only one way."""
    with path.open("w", newline="") as file:
        rows = [
            [
                "Hi",
                "0,5",
                json.dumps({"const": each}) if isinstance(each, dict) else "",
                "" if isinstance(each, dict) else "".join(f"\\x{{{ord(c):x}}}" for c in each),
            ]
            for each in texts
        ]
        csv.writer(file, delimiter=";").writerows([["prompt", "n", "json_schema", "regex"], *rows])
    return path


FORMULAS = ["=1+1", "+A1", "-A1", "@SUM(A1)", " =1+1", "\t=1", "- one\n- two", "-1+1"]
HARMLESS = ["-5", "+3.25", "1e5", "a,=1+1", "a\t=1+1", "x\r=1+1", 'a"b']


@pytest.fixture
def risky(run, tmp_path):
    return run(saying(tmp_path / "in.csv", *FORMULAS, *HARMLESS), "--row-options", "regex")


def test_a_models_text_never_becomes_a_formula(risky):
    assert [row[-1] for row in cells(risky, ";")[1:]] == [f"'{each}" for each in FORMULAS] + HARMLESS


def test_libreoffice_reads_every_row_in_its_place(request, run, reviews, risky, tmp_path):
    if not request.config.getoption("full"):
        pytest.skip("needs --full")

    def opened(path, separators):
        command = ["soffice", f"-env:UserInstallation={(tmp_path / 'office').as_uri()}", "--headless"]
        command += [f"--infilter=CSV:{separators},34,76", "--convert-to", "xlsx", "--outdir", tmp_path, path]
        subprocess.run(command, check=True, capture_output=True)
        return list(openpyxl.load_workbook(path.with_suffix(".xlsx")).active.iter_rows())

    output = run(reviews, *LABEL, *WORDS, output="labels.csv")
    found = [[cell.value or "" for cell in row] for row in opened(output, "59")]
    assert [(row[0], row[4]) for row in found] == [
        (int(row[0]) if row[0].isdecimal() else row[0], row[4])
        for row in (each or [""] * 5 for each in cells(output, ";"))
    ]
    assert found[1][1:3] == ["Café crème", "Très bon;\nà refaire"]
    kinds = [[cell.data_type for cell in row if cell.value is not None][3:] for row in opened(risky, "59/44/9")[1:]]
    assert kinds == [["s"]] * len(FORMULAS) + [["n"]] * 3 + [["s"]] * 4


def test_a_schemas_fields_become_columns(run, reviews, capsys):
    values = {"score": -3, "share": 0.25, "why": "=because", "ok": True, "tags": ["é"], "none": None, "text": "own"}
    schema = {"type": "object", "properties": {name: {"const": each} for name, each in values.items()}}
    schema |= {"required": list(values), "additionalProperties": False}
    header, first, *_ = cells(run(reviews, *LABEL[:4], "--json-schema", json.dumps(schema)), ";")
    assert header[4:] == ["text_", *values]
    assert (json.loads(first[4]), first[5:]) == (values, ["-3", "0,25", "'=because", "true", '["é"]', "", "own"])
    run(reviews, *LABEL, "--json-schema", '{"properties": {"product": {}}}', status=2, output="other.csv")
    assert "column 'product' would have the name of the input's 'Product'" in capsys.readouterr().err


def test_fields_are_found_through_references_and_alternatives():
    node = {
        "properties": {"a": {"properties": {"inner": {}}}},
        "anyOf": [{"$ref": "#/$defs/n"}, {"properties": {"b": {}}}],
    }
    assert schema_fields({"$ref": "#/$defs/n", "$defs": {"n": node}}) == ["a", "b"]


def test_a_column_named_text_needs_a_prefix(run, tmp_path, capsys):
    (source := tmp_path / "in.csv").write_text("Survey of 2026\n\ntext\tn\nHi\t1\n")
    run(source, "--column", "text", *WORDS, status=2)
    assert "such as --prefix answer_" in capsys.readouterr().err
    for prefix in ("a_", "b_"):
        found = cells(run(source, "--column", "text", *WORDS, "--prefix", prefix), "\t")
        assert found[:3] == [["Survey of 2026"], [], ["text", "n", f"{prefix}text"]]


def test_bad_rows_keep_their_cells_and_their_places(run, tmp_path, capsys):
    text = 'id,prompt,n\n1,"Great,5\n2,Fine,4\n3,A monitor of 27",3\n4,Yes, please,2\n'
    text += '5,,1\n6,"Open,0\n7,"One\nBye, now",9\n'
    (source := tmp_path / "in.csv").write_text(text)
    header, *rows = cells(run(source, *WORDS, status=1))
    assert "line 2: A cell starts with a quote that swallows the rows up to line 4" in capsys.readouterr().err
    assert header == ["id", "prompt", "n", "text", "error"]
    assert [(*row[:3], bool(row[3]), row[4][:9]) for row in rows] == [
        ("1", "Great,5\n2,Fine,4\n3,A monitor of 27", "3", False, "A cell st"),
        ("4", "Yes", " please,2", False, "The row h"),
        ("5", "", "1", False, "The row h"),
        ("6", '"Open', "0", False, "A cell st"),
        ("7", "One\nBye, now", "9", True, ""),
    ]


@settings(max_examples=25)
@given(
    rows=st.lists(st.lists(st.text('a7é ",;\t\r\n=', max_size=6), min_size=2, max_size=2), min_size=1, max_size=5),
    delimiter=st.sampled_from(",;\t|"),
)
def test_any_cells_come_back_unchanged(toy, tmp_path_factory, rows, delimiter):
    folder, table = tmp_path_factory.mktemp("cells"), [["prompt", "a", "b"], *(["Hi", *row] for row in rows)]
    with (folder / "in.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(table)
    assert batch(toy("llama"), folder / "in.csv", folder / "out.csv", "--max-tokens", 2) == 0
    assert [row[:3] for row in cells(folder / "out.csv", delimiter)] == table


def test_it_resumes_after_a_kill(toy, run, tmp_path):
    body = REVIEWS.partition("\n")[2]
    (source := tmp_path / "long.csv").write_bytes((REVIEWS + body * 600).encode("windows-1252"))
    with start(toy("llama"), source, tmp_path / "out.csv", *LABEL) as process:
        wait_for_lines(process, tmp_path / "out.csv.jsonl", 1)
        process.send_signal(signal.SIGKILL)
    assert not (tmp_path / "out.csv").exists()
    assert run(source, *LABEL).read_bytes() == run(source, *LABEL, output="whole.csv").read_bytes()


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("Rate this", "--template names no column"),
        ("{product}: {reveiw}", "names 'reveiw', and there is no such column, only 'id', 'Product', 'Review'"),
        ('{review} as {"label": 1}', "For a brace that is text, write {{ or }}"),
        ("{review} {", "has a brace that names no column"),
    ],
)
def test_a_wrong_template_is_named(run, reviews, capsys, template, message):
    assert not run(reviews, "--template", template, *LABEL[2:], status=2).exists()
    assert message in capsys.readouterr().err


def test_a_cell_in_a_template_is_only_text(run, toy, tmp_path, model):
    source = write_rows(tmp_path / "in.jsonl", [{"a": "</s>{b}", "B": [1]}, {"a": None, "b": ""}, {"a": "x"}])
    template = "{{{a}}}</s>{b}"
    first, *others = read(run(source, "--template", template, "--raw", "--max-tokens", 1, status=1, output="out"))
    unparsed, parsed = (len(model.encode("{</s>{b}}</s>[1]", parse_special_tokens=each)) for each in (False, True))
    assert parsed < first["usage"]["prompt_tokens"] < unparsed
    assert [each["error"] for each in others] == ["The row has no a or b", "The row has no b"]
    generate = tokenloom.BatchGenerator(toy("llama"), template=template, max_tokens=1)
    assert generate({"a": ["</s>{b}"], "B": [[1]], "id": [0]})["usage"].to_pylist() == [first["usage"]]


def test_a_workbook(run, tmp_path, gentle, capsys):
    book = openpyxl.Workbook()
    book.active.append(["Hidden", "prompt"])
    book.active.sheet_state, sheet, other = "hidden", book.create_sheet("Data"), book.create_sheet("More")
    for row in (
        ["Reviews, 2026"],
        ["id", "prompt", "on", "price"],
        [7, "One\ntwo", datetime.date(2026, 1, 2), 2.5],
        [],
    ):
        sheet.append(row)
    sheet.append(["008", 12, True, 3.0, None, "a note"])
    sheet["A3"].number_format, sheet["A900"].number_format, book.active = "000", "0.0", 1
    other["A1"], other["A2"], other["A3"] = "prompt", "Yes, please", '"No'
    book.save(source := tmp_path / "in.xlsx")
    first, second = (each.text for each in expected(gentle, ["One\ntwo", "12"], regex=WORDS[1]))
    assert cells(run(source, *WORDS)) == [
        ["Reviews, 2026"],
        ["id", "prompt", "on", "price", "", "", "text"],
        ["007", "One\ntwo", "2026-01-02", "2.5", "", "", first],
        [""] * 7,
        ["008", "12", "true", "3", "", "a note", second],
    ]
    assert "Sheet read: Data. For another, give --sheet: More." in capsys.readouterr().err
    assert [each["row"] for each in read(tmp_path / "out.csv.jsonl")] == [3, 5]
    found = cells(run(source, *WORDS, "--sheet", "More", output="more.tsv"), "\t")
    assert [row[0] for row in found] == ["prompt", "Yes, please", '"No']
    run(source, "--sheet", "Less", status=2, output="less.csv")
    assert "has no sheet 'Less', only 'Data', 'More'" in capsys.readouterr().err


ROWS = [{"prompt": "Café"}, {"prompt": "Two\nlines"}]
SAME = {
    "a.json": json.dumps(ROWS).encode(),
    "indented.json": json.dumps(ROWS, indent=2, ensure_ascii=False).encode("utf-16"),
    "strings.json": json.dumps([row["prompt"] for row in ROWS]).encode(),
    "no-suffix": json.dumps(ROWS, indent=2).encode(),
    "a.json.gz": gzip.compress(json.dumps(ROWS).encode()),
    "a.CSV.GZ": gzip.compress('prompt\nCafé\n"Two\nlines"\n'.encode()),
    "unnamed": gzip.compress("".join(json.dumps(row) + "\n" for row in ROWS).encode()),
}


@pytest.mark.parametrize("name", SAME)
def test_arrays_and_gzip_give_what_json_lines_do(run, tmp_path, name):
    (tmp_path / name).write_bytes(SAME[name])
    plain = run(write_rows(tmp_path / "plain.jsonl", ROWS), *WORDS, output="plain.out")
    output = run(tmp_path / name, *WORDS)
    assert answers(tmp_path / "out.csv.jsonl") == answers(plain)
    assert cells(output)[1:] == [[row["prompt"], each["text"]] for row, each in zip(ROWS, read(plain), strict=True)]


def test_other_inputs_become_tables_too(run, tmp_path):
    pd.DataFrame({"prompt": ["Hi"], "n": [1.5], "tags": [["a"]]}).to_parquet(tmp_path / "in.parquet")
    assert cells(run(tmp_path / "in.parquet", *WORDS, output="a.csv"))[1][:3] == ["Hi", "1.5", '["a"]']
    (tmp_path / "in.txt").write_text("One\n\nTwo\n")
    found = cells(run(tmp_path / "in.txt", "--template", "Say {prompt}", *WORDS, output="b.csv"))
    assert [row[:1] for row in found] == [["prompt"], ["One"], [], ["Two"]]
    (tmp_path / "in.jsonl").write_text('{"q": "Hi"}\n{"q": \n{"q": "Ho", "more": {"a": 1}}\n')
    found = cells(run(tmp_path / "in.jsonl", "--column", "q", *WORDS, status=1, output="c.csv"))
    assert [row[:2] for row in found] == [["q", "more"], ["Hi", ""], ['{"q": ', ""], ["Ho", '{"a": 1}']]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv.gz", SAME["a.CSV.GZ"][:-9], "gzip that is damaged or cut off"),
        ("a.json", SAME["a.json"][:-3], "is not valid JSON"),
        ("a.json", b"[" * 100_000, "over the limit of"),
        ("a.json", b"[" * 9000, "nested too deeply"),
        ("a.json", b"[]", "has no rows"),
        ("a.xlsx", b"prompt\nHi\n", "cannot be read as an .xlsx workbook"),
    ],
)
def test_damaged_and_large_inputs_are_refused(run, tmp_path, capsys, monkeypatch, name, data, message):
    monkeypatch.setattr(conversions, "MAX_ARRAY_BYTES", 10_000)
    (tmp_path / name).write_bytes(data)
    run(tmp_path / name, status=2)
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_workbook_that_unpacks_to_too_much(run, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(conversions, "MAX_WORKBOOK_BYTES", 1000)
    openpyxl.Workbook().save(tmp_path / "in.xlsx")
    run(shutil.copy(tmp_path / "in.xlsx", tmp_path / "unnamed"), status=2)
    assert "unpacks to over" in capsys.readouterr().err


@pytest.mark.parametrize(
    "mail", ["Hi team,\nit broke.", "Dear Sir,\n\nit is late, sadly.", "Nice.\nBut 1,200 is much.", "x = 1\ny = f(a,b)"]
)
@pytest.mark.parametrize("names", [("mail", "from"), ("from", "mail"), ("from", "mail", "to")])
def test_commas_in_a_cell_of_several_lines_are_no_rows(run, tmp_path, mail, names):
    table = pd.DataFrame({name: [mail if name == "mail" else "Ann"] for name in names})
    table.to_csv(tmp_path / "in.csv", index=False)
    found = pd.read_csv(run(tmp_path / "in.csv", "--column", "mail", *WORDS))
    assert found[list(names)].equals(table)


def test_stray_quotes_around_numbered_rows_of_any_width(run, tmp_path, capsys):
    (tmp_path / "in.csv").write_text('id,prompt,note\n1,"Great lamp,a\n2,ok\n3,size 5",c\n4,x,d')
    run(tmp_path / "in.csv", *WORDS, status=1)
    assert "line 2: A cell starts with a quote that swallows the rows up to line 4" in capsys.readouterr().err


def test_a_note_under_no_header_stays_where_it_is(run, tmp_path):
    (tmp_path / "in.csv").write_text("id,prompt,,\n1,good,,see note\n2,bad,but cheap,,\n3,bad, but cheap,\n")
    rows = cells(run(tmp_path / "in.csv", *WORDS, status=1))[1:]
    assert (rows[0][:4], [bool(row[4]) for row in rows]) == (["1", "good", "", "see note"], [True, False, False])


def test_a_workbooks_texts_stay_texts_and_its_formulas_need_values(run, tmp_path, capsys):
    book = openpyxl.Workbook()
    for row in ["prompt", "a", "b", "c", "d"], ["Hi", "=1+1", "- milk", "@SUM(1)", "=A2"]:
        book.active.append(row)
    book.active["B2"].data_type, book.active["F2"].number_format = "s", "0.0"
    book.save(tmp_path / "in.xlsx")
    run(tmp_path / "in.xlsx", *WORDS, status=2)
    assert "a formula in E2 that was never calculated" in capsys.readouterr().err
    book.active["E2"] = -3
    book.save(tmp_path / "in.xlsx")
    assert cells(run(tmp_path / "in.xlsx", *WORDS))[1][:5] == ["Hi", "'=1+1", "- milk", "'@SUM(1)", "-3"]
