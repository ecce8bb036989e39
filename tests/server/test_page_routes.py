"""The routes that the page's script calls, without a browser."""

import base64
import json

import pytest
from markdown_it.tree import SyntaxTreeNode
from support import manual, picture_toys
from support.server import send

from tokenloom.chat.markdown import PARSER
from tokenloom.server.page_api.markdown import to_elements
from tokenloom.server.page_api.routes import MAX_MARKDOWN_BYTES

HELLO = [{"role": "user", "content": "Hello"}]


def events(url, **body):
    status, _, text = send(url, "/page/reply", body)
    assert status == 200, text
    return [json.loads(line.removeprefix("data: ")) for line in text.splitlines() if line.startswith("data: {")]


def kept(drawn):
    return [{"id": token["id"], "bytes": token["bytes"]} for event in drawn for token in event.get("tokens", ())]


def plain(elements):
    return "".join(each if isinstance(each, str) else plain(each.children) for each in elements)


def test_they_need_the_key(start_rigged):
    bodies = {"reply": {"messages": HELLO, "max_tokens": 1}, "markdown": {"text": "a"}, "open": {}}
    with start_rigged("--api-key", "sesame") as url:
        assert [send(url, f"/page/{name}", body)[0] for name, body in bodies.items()] == [401] * 3
        answers = [send(url, f"/page/{name}", body, {"x-api-key": "sesame"}) for name, body in bodies.items()]
        assert [status for status, *_ in answers] == [200, 200, 400]
        assert send(url, "/page/main.js")[0] == 200


@pytest.mark.parametrize(
    ("path", "body", "status", "said"),
    [
        ("reply", {}, 400, "messages is required"),
        ("reply", {"messages": []}, 400, "must end with one from the user"),
        ("reply", {"messages": HELLO * 2}, 400, "role of message 2"),
        ("reply", {"messages": HELLO, "max_tokens": "a"}, 400, "max_tokens"),
        ("reply", {"messages": HELLO, "kept": [{"id": 10**9, "bytes": []}]}, 409, "Another model"),
        ("reply", {"messages": HELLO, "kept": [{"id": 50, "bytes": [0, 1]}]}, 409, "Another model"),
        ("markdown", {"text": 1}, 400, "text must be"),
        ("markdown", b"{", 400, "JSON"),
        pytest.param("markdown", {"text": "a" * MAX_MARKDOWN_BYTES}, 413, "over the limit", id="long"),
        ("open", {"name": "a", "file": "a.json"}, 400, "must be a data URL"),
    ],
)
def test_bad_requests(toy_server, path, body, status, said):
    answer = send(toy_server, f"/page/{path}", body)
    assert answer[0] == status
    assert said in answer[2]["error"]["message"]


def test_a_chat_from_a_windows_editor_opens(toy_server):
    data = (manual.ROOT / "tests/data/chat-version-1.json").read_text().encode("utf-16")
    _, _, chat = send(
        toy_server, "/page/open", {"name": "a", "file": f"data:;base64,{base64.b64encode(data).decode()}"}
    )
    assert (len(chat["turns"]), chat["unanswered"]) == (2, "And 茶?")


def test_a_reply_that_goes_on_inside_its_thinking_is_still_split(actor):
    actor.says("<think>Let me ")
    first = events(actor, messages=HELLO)[:-1]
    actor.says("see.</think>Four.")
    rest = events(actor, messages=HELLO, kept=kept(first))
    assert actor.prompts()[-1].endswith("<think>Let me ")
    assert ["".join(event[part] for event in rest) for part in ("thinking", "text")] == ["Let me see.", "Four."]


def test_a_reply_that_filled_the_window_goes_on_without_the_oldest_turns(start_rigged):
    messages = [*[*HELLO, {"role": "assistant", "content": "Yes"}] * 3, *HELLO]
    with start_rigged("--context-length", 256) as url:
        first = events(url, messages=messages, ignore_eos=True)
        assert (first[0]["start"]["dropped"], first[-1]["end"]["cutBy"]) == (0, "context_length")
        branch = events(url, messages=messages, kept=kept(first)[:-1], max_tokens=5, ignore_eos=True)
        assert (branch[0]["start"]["dropped"], len(kept(branch))) == (0, 1)
        rest = events(url, messages=messages, kept=kept(first), max_tokens=5, ignore_eos=True)
        assert rest[0]["start"]["dropped"]
        assert len(kept(rest)) == 5


@pytest.mark.parametrize(
    "source",
    [
        "2*3*4, x**2 + y**2, __init__ and C:\\dir\\*.py",
        "List<int> &amp; <!-- note --> <http://a.example>",
        "[a]: http://a.example",
        "[a](data:text/html,b) [c](JavaScript:d)",
        "| a |\n|---|\n| 1 | surplus |",
        pytest.param("> " * 40 + "deep", id="quotes"),
        pytest.param("*a " * 2000 + "b" + " c*" * 2000, id="emphasis"),
    ],
)
def test_markdown_hides_no_text(source):
    assert plain(to_elements(source)) == source


def test_a_links_title_is_shown_and_so_is_an_address_with_no_label():
    source = "[a](http://a.example 'one') [b](/b 'two') [](http://c.example)"
    assert plain(to_elements(source)) == "a (one) b (/b) (two) http://c.example"


@pytest.mark.parametrize(
    "source",
    [
        pytest.param(("|a" * 256 + "\n" + "|-" * 256 + "\n" + "x\n" * 256 + "\n") * 4, id="padded rows"),
        pytest.param(("|a" * 30 + "\n" + "|-" * 30 + "\n" + "x\n" * 30 + "\n") * 40, id="many padded tables"),
        pytest.param("> # a\nb\n" * 1000, id="quotes that look ahead"),
        pytest.param(("- " * 8 + "a\n") * 7000, id="nested lists"),
        pytest.param("*a* " + "[" * 100_000, id="labels"),
        pytest.param("*a* " + "[a](" * 30 + "b" * 100_000, id="addresses"),
        pytest.param("*a " * 100 + "b" + " c*" * 100, id="nested emphasis"),
    ],
)
def test_markdown_that_takes_too_much_work_is_plain_text_here_and_in_the_terminal(source):
    _, inline, _ = PARSER.parse(source)
    assert [token.content for token in inline.children] == [source]
    assert to_elements(source) == [("p", [source], "")]


def test_emphasis_does_not_search_its_siblings_and_references_are_not_expanded(monkeypatch):
    monkeypatch.delattr(SyntaxTreeNode, "previous_sibling")
    assert plain(to_elements("*a* 2*3*4")) == "a 2*3*4"
    source = f"[a]: http://a.example/{'b' * 1000}\n\n" + "[a] " * 1000
    assert len(str(to_elements(source))) < 2 * len(source)


def test_an_ordinary_reply_at_the_size_limit_is_rendered():
    table = "| Name | Size | Note |\n|---|--:|---|\n" + "| `item` | 1,024 | **fine**, mostly |\n" * 20 + "| short |\n"
    part = f"## Part\n\nSome *words*, and [a link](https://a.example/b).\n\n- one\n  - two\n\n> Said.\n\n{table}\n"
    count = MAX_MARKDOWN_BYTES // len(json.dumps(part))
    assert [each.tag for each in to_elements(part * count)] == ["h2", "p", "ul", "blockquote", "table"] * count


@pytest.mark.parametrize("later", [[], [{"role": "assistant", "content": "Yes"}, *HELLO]], ids=["last", "earlier"])
def test_a_picture_that_the_model_cannot_read_comes_with_advice(actor, later):
    url = f"data:image/png;base64,{base64.b64encode(picture_toys.saved(picture_toys.drawn(8, 8))).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is it?"}]
    status, _, answer = send(actor, "/page/reply", {"messages": [{"role": "user", "content": parts}, *later]})
    assert status == 400
    assert "use Edit to remove those in this chat, or press New" in answer["error"]["message"]
