"""An option is declared once."""

import json
import subprocess
import sys
from pathlib import Path

from tokenloom import options

DECLARATION = '    weft: Annotated[int | None, Option("Threads across.", default=7, limits=(1, 9))]\n'
PROGRAM = """
import contextlib, io, json, sys, types

import tokenloom

options = sys.modules["tokenloom.options"] = types.ModuleType("tokenloom.options")
exec(sys.stdin.read(), vars(options))

from support.commands import run_command

used, resolve = [], options.OptionReader.resolve
options.OptionReader.resolve = lambda *given: used.append((resolved := resolve(*given)).weft) or resolved
model, report = sys.argv[1], {}


def command(*arguments, stdin=""):
    with contextlib.redirect_stdout(io.StringIO()) as shown, contextlib.redirect_stderr(shown):
        run_command([arguments[0], model, "--max-tokens", 1, *arguments[1:]], stdin.encode())
    return shown.getvalue()


for way, use in {
    "default": lambda: tokenloom.load(model).generate("Hi", max_tokens=1),
    "python": lambda: tokenloom.load(model).generate("Hi", max_tokens=1, weft=1),
    "flag": lambda: command("generate", "Hi", "--weft", 2),
    "set": lambda: command("chat", stdin="/set weft 3\\nHi\\n"),
    "field": lambda: command("batch", "rows.jsonl", "-o", "a"),
    "cell": lambda: command("batch", "rows.csv", "-o", "b", "--row-options", "weft"),
    "http": lambda: command("batch", "bodies.jsonl", "-o", "c"),
}.items():
    use()
    report[way] = used[-1]
report["help"] = command("generate", "--help")
report["range"] = command("generate", "Hi", "--weft", 10)
report["resume"] = command("batch", "rows.jsonl", "-o", "a", "--weft", 8)
print(json.dumps(report))
"""


def test_one_new_line_gives_an_option_everywhere(toy, tmp_path, monkeypatch):
    """The package runs with one more line in `Options`. Its use is a read of the resolved options."""
    source = Path(options.__file__).read_text().replace("    max_tokens: ", f"{DECLARATION}    max_tokens: ", 1)
    (tmp_path / "rows.jsonl").write_text('{"prompt": "Hi", "weft": 4}')
    (tmp_path / "rows.csv").write_text("prompt,weft\nHi,5")
    (tmp_path / "bodies.jsonl").write_text('{"url": "/v1/completions", "body": {"prompt": "Hi", "weft": 6}}')
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=":")
    command = [sys.executable, "-c", PROGRAM, toy("llama")]
    report = json.loads(subprocess.check_output(command, input=source, text=True, cwd=tmp_path))
    assert "--weft N Threads across." in " ".join(report.pop("help").split())
    assert report.pop("range") == "Error: --weft must be an integer from 1 to 9, not 10\n"
    assert "--weft was unset and is now 8" in report.pop("resume")
    assert report == {"default": 7, "python": 1, "flag": 2, "set": 3, "field": 4, "cell": 5, "http": 6}
