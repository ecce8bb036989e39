"""The page as a place to chat, in a browser: reading, editing, keeping, and a server that changes or is busy."""

import json
import re
import signal
import socket
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect
from support import manual, picture_toys, rigged_server, scripted_server
from support.browsers import (
    button,
    clipboard,
    configure,
    press,
    ready,
    reload,
    send,
    switch_to,
    tokens,
)
from support.scripts import TEMPLATE, prompts_of, scripted
from support.server import begin, eventually, metric, serving
from test_replicas import NGINX, nginx

import tokenloom
from tokenloom.cli.chat.saved import ChatFiles

DATA = manual.ROOT / "tests/data"
GREEDY = {"temperature": 0, "max_tokens": 6}
CODE = 'def f(x):\n    return "<b>" * x'
MARKDOWN = f"# Title\n\n3. **three**\n4. `four`\n\n```python\n{CODE}\n```\n\n| a | b |\n|---|--:|\n| 1 | 2 |"


@pytest.fixture(scope="module")
def actor(actor_folder, tmp_path_factory):
    """A server whose model follows a script, and which takes one request at a time."""
    with scripted(actor_folder, tmp_path_factory.mktemp("script"), "--max-requests", 1) as url:
        yield url


@pytest.fixture
def page(visit, actor):
    actor.says("Yes.")
    return ready(visit(actor))


def chat(page, *questions):
    for question in questions:
        send(page, question)
    expect(page.locator("#error")).to_be_empty()


def user(text):
    return {"role": "user", "content": text}


def titles(page):
    return page.locator("#conversations bdi")


def stored(page):
    """Everything that the browser keeps for the page, as text."""
    return page.evaluate(
        """async () => {
            const result = (request) => new Promise((resolve) => (request.onsuccess = () => resolve(request.result)));
            const found = [localStorage, sessionStorage];
            for (const {name} of await indexedDB.databases()) {
                const database = await result(indexedDB.open(name));
                for (const store of database.objectStoreNames) {
                    found.push(await result(database.transaction(store).objectStore(store).getAll()));
                }
            }
            return JSON.stringify(found);
        }"""
    )


def open_file(page, path):
    page.locator("#chat-file").set_input_files(path)


def save_file(page, path):
    button(page, "Chats").click()
    with page.expect_download() as download:
        page.locator("#conversations li").first.get_by_text("Save").click()
    download.value.save_as(path)
    button(page, "Close").click()
    return path


def test_a_reload_brings_everything_back(page, actor):
    page.get_by_label("System message").fill("Be brief.")
    configure(page, temperature=0.25)
    chat(page, "One", "Two")
    switch_to(page, "Probabilities")
    shown, speeds = tokens(page).all_text_contents(), page.locator(".speed").all_text_contents()
    page.locator("#prompt").fill("A draft")
    reload(page)
    expect(page.locator(".asked")).to_have_text(["One", "Two"])
    expect(tokens(page)).to_have_text(shown)
    expect(page.locator(".speed")).to_have_text(speeds)
    expect(page.locator("#prompt")).to_have_value("A draft")
    expect(page.get_by_label("System message")).to_have_value("Be brief.")
    expect(page.get_by_label("Temperature")).to_have_value("0.25")
    tokens(page).first.click()
    expect(page.locator("#token-facts")).to_contain_text("Token 1")
    chat(page, "Three")
    assert re.search(r"Be brief\..*One.*Yes\..*Two.*Yes\..*Three", actor.prompts()[-1], re.S)

    press(page, "Use the model\u2019s defaults")
    expect(page.get_by_label("Temperature")).to_have_value("0.8")


def test_conversations_are_listed_deleted_and_not_kept_on_request(page):
    expect(page.locator("#welcome")).to_contain_text("Conversations are kept in this browser")
    for question in ("Apples", "Pears", "Plums"):
        chat(page, question)
        press(page, "New")
    button(reload(page), "Chats").click()
    titles(page).first.click()
    expect(page.locator(".asked")).to_have_text(["Plums"])
    button(page, "Chats").click()
    expect(titles(page)).to_have_text(["Plums", "Pears", "Apples"])
    button(page, "Delete Plums").click()
    expect(titles(page)).to_have_text(["Pears", "Apples"])
    assert "Plums" not in stored(page)
    expect(page.locator(".turn")).to_have_count(0)
    titles(page).last.click()
    expect(page.locator(".asked")).to_have_text(["Apples"])

    page.locator("#prompt").fill("Quinces")
    assert all(word in stored(page) for word in ("Apples", "Pears", "Quinces"))
    button(page, "Chats").click()
    page.get_by_role("switch").uncheck()
    expect(titles(page)).to_have_text(["Apples"])
    button(page, "Close").click()
    chat(page, "Figs")
    expect(page.locator(".asked")).to_have_text(["Apples", "Figs"])
    assert not re.search("Apples|Pears|Quinces|Figs", stored(page))
    expect(reload(page).locator("#welcome")).to_contain_text("Conversations are not kept")

    chat(page, "Dates")
    button(page, "Chats").click()
    page.get_by_role("switch").check()
    eventually(lambda: "Dates" in stored(page))
    expect(reload(page).locator(".asked")).to_have_text(["Dates"])


def test_two_tabs_do_not_overwrite_each_other(page, visit, actor):
    chat(page, "Shared")
    other = ready(visit(actor, beside=page))
    chat(other, "Theirs")
    page.bring_to_front()
    chat(page, "Mine")
    expect(reload(page).locator(".asked")).to_have_text(["Shared", "Mine"])
    expect(reload(other).locator(".asked")).to_have_text(["Shared", "Theirs"])


def test_chats_move_between_the_page_and_the_command(page, actor, tmp_path):
    sample = ChatFiles().load(DATA / "chat-version-1.json")
    open_file(page, DATA / "chat-version-1.json")
    expect(page.locator(".asked")).to_have_text([turn.question for turn in sample.turns])
    expect(page.locator(".reading strong")).to_have_text("Coffee")
    expect(page.get_by_label("System message")).to_have_value(sample.system)
    expect(page.locator("#prompt")).to_have_value(sample.unanswered)
    press(page, "Send")
    saved = ChatFiles().load(path := save_file(page, tmp_path / "text.json"))
    assert (saved.system, saved.turns) == (sample.system, [*sample.turns, (sample.unanswered, "Yes.", ())])
    assert json.loads(path.read_text())["version"] == 1

    open_file(page, DATA / "chat-version-2.json")
    expect(page.locator(".turn img")).to_have_count(2)
    expect(page.locator("#attached img")).to_have_count(1)
    saved = ChatFiles().load(save_file(page, tmp_path / "pictures.json"))
    assert saved.turns == ChatFiles().load(DATA / "chat-version-2.json").turns

    path.write_text('{"format": "other"}')
    open_file(page, path)
    expect(page.get_by_role("alert")).to_contain_text("text.json is not a saved chat")
    expect(page.locator(".turn img")).to_have_count(2)


def test_retry_uses_the_new_system_message(page, actor):
    actor.says("Plain.", ("pirate", "Arr."))
    chat(page, "Hello")
    page.get_by_label("System message").fill("You are a pirate.")
    press(page, "Retry")
    expect(page.locator(".reading")).to_have_text(["Arr."])


def test_undo_returns_the_message_to_the_box(page):
    chat(page, "One", "Two\nlines")
    page.locator("#prompt").fill("More")
    press(page, "Undo")
    expect(page.locator("#prompt")).to_have_value("Two\nlines\nMore")
    page.locator("#prompt").fill("")
    expect(page.locator(".asked")).to_have_text(["One"])
    eventually(lambda: "lines" not in stored(page))
    press(reload(page), "Undo")
    expect(page.locator("#prompt")).to_have_value("One")
    expect(page.locator(".turn")).to_have_count(0)


def test_any_message_can_be_edited(page, actor):
    chat(page, "One", "Two", "Three")
    button(page, "Edit reply").first.click()
    page.get_by_label("Edited text").fill("*Never.*")
    press(page, "Keep")
    expect(page.locator(".reading")).to_have_text(["Never.", "Yes.", "Yes."])

    button(page, "Edit message").nth(1).click()
    page.get_by_label("Edited text").fill("Dropped")
    page.keyboard.press("Escape")
    button(page, "Edit message").nth(1).click()
    expect(page.get_by_label("Edited text")).to_have_value("Two")
    page.get_by_label("Edited text").fill("Second")
    press(page, "Send again")
    expect(page.locator(".asked")).to_have_text(["One", "Second"])
    assert re.search(r"One.*\*Never\.\*.*Second", actor.prompts()[-1], re.S)
    assert not re.search("Two|Three", actor.prompts()[-1])
    press(page, "Undo")
    expect(page.locator(".asked")).to_have_text(["One", "Two", "Three"])


def test_markdown_is_rendered_and_copied_without_the_end_token(page, actor):
    actor.says(MARKDOWN)
    chat(page, "Code, please")
    reading = page.locator(".reading")
    expect(reading.locator("td.align-right")).to_have_text("2")
    expect(reading.locator("h1")).to_have_text("Title")
    from_three = reading.locator("ol:has(> li:first-child[value='3'])")
    expect(from_three.locator("li :is(strong, code)")).to_have_text(["three", "four"])
    expect(reading.locator("pre")).to_have_css("font-family", re.compile("monospace"))
    button(page, "Copy code").click()
    expect(button(page, "Copy code")).to_have_text("Copied")
    assert clipboard(page) == CODE

    page.evaluate("delete Navigator.prototype.clipboard")  # as on plain HTTP to another machine
    button(page, "Copy reply").click()
    expect(button(page, "Copy reply")).to_have_text("Copied")
    assert clipboard(page) == MARKDOWN

    expect(tokens(switch_to(page, "Probabilities")).last).to_have_text("</s>")
    page.locator(".reply").select_text()
    page.keyboard.press("Control+c")
    assert clipboard(page).rstrip().endswith("| 1 | 2 |")


@pytest.mark.parametrize("numbers", [(3, 2, 1), (0, 1, 1, 4), (1914, 1939)], ids=str)
def test_a_list_keeps_the_numbers_that_were_written(page, actor, numbers):
    actor.says("".join(f"{number}. item\n" for number in numbers))
    chat(page, "A list, please")
    items = page.locator(".reading ol li")
    expect(items).to_have_count(len(numbers))
    assert items.evaluate_all("all => all.map(item => item.getAttribute('value'))") == list(map(str, numbers))
    room = page.locator(".reading ol").evaluate("list => parseFloat(getComputedStyle(list).paddingInlineStart)")
    assert room > 10 * len(str(max(numbers)))


def test_a_reply_is_never_markup_and_loads_nothing(page, actor):
    tags = f'<img src="{actor}/a"> <script>alert(1)</script> <style>p{{}}</style>'
    actor.says(f"{tags}\n\n![b]({actor}/b) [c](javascript:alert(1)) [d](/d)\n\n```<i>\n<u>\n```")
    asked = []
    page.on("request", lambda request: asked.append(urlsplit(request.url).path))
    chat(page, "<b>Hi</b>")
    reading = page.locator(".reading")
    expect(reading.locator("pre")).to_have_text("<u>")
    expect(reading.locator("p")).to_have_text([tags, "!b [c](javascript:alert(1)) d (/d)"])
    expect(page.locator(".turn :is(img, script, style, i, u, b)")).to_have_count(0)
    links = reading.locator("a").evaluate_all("all => all.map(a => [a.href, a.rel])")
    assert links == [[f"{actor}/b", "noopener noreferrer"]]
    assert set(asked) <= {"/v1/models", "/page/reply", "/page/markdown", "/page/icon.svg"}


def test_thinking_is_folded_away_and_not_sent_back(page, actor):
    actor.says("<think>Let me see.\nHmm.</think>Four.")
    chat(page, "Two and two?")
    expect(page.locator(".reading")).to_have_text("Four.")
    expect(page.locator(".thinking")).to_be_hidden()
    button(page, "Thinking").click()
    expect(page.locator(".thinking")).to_be_visible()
    expect(page.locator(".thinking")).to_have_text("Let me see. Hmm.")
    button(page, "Thinking").click()

    visible = switch_to(page, "Probabilities").locator(".reply .token:visible")
    assert "".join(visible.all_text_contents()) == "Four.</s>"
    visible.first.click()
    page.keyboard.press("ArrowUp")
    page.keyboard.press("ArrowLeft")
    assert "".join(visible.all_text_contents()) == "<think>Let me see.\nHmm.</think>Four.</s>"
    chat(page, "Sure?")
    assert "Four." in actor.prompts()[-1]
    assert "Hmm" not in actor.prompts()[-1]


def test_a_decimal_comma_is_read_and_other_slips_are_refused(page):
    page.get_by_label("Temperature").fill("")
    page.get_by_label("Temperature").press_sequentially("0,5")
    page.evaluate("() => { const own = fetch; fetch = (...all) => (window.sent ??= []).push(all) && own(...all); }")
    chat(page, "Hi")
    bodies = page.evaluate("sent.filter(([path]) => path === 'page/reply').map(([, {body}]) => JSON.parse(body))")
    assert [body["temperature"] for body in bodies] == [0.5]
    for slip, said in (({"max_tokens": "1,000"}, "Most new tokens must be a whole"), ({"top_p": "0,,5"}, "Top-p must")):
        configure(page, **slip)
        send(page, "Again")
        expect(page.get_by_role("alert")).to_contain_text(said)
    expect(page.locator(".turn")).to_have_count(1)


def test_one_request_at_a_time_is_enough_and_a_full_server_is_waited_for(page, actor):
    refused = metric(actor, "requests_total", status="429")
    chat(page, "One", "Two", "Three")
    expect(page.locator(".reading")).to_have_text(["Yes."] * 3)
    assert metric(actor, "requests_total", status="429") == refused

    actor.says("Yes.", ("Endless", "More. " * 30_000))
    with begin(actor, {"prompt": "Endless", "max_tokens": 150_000, "stream": True}):
        eventually(lambda: metric(actor, "requests_open") == 1)
        expect(reload(page).locator(".reading[aria-busy=false]")).to_have_count(3)
        send(page, "Four", wait=False)
        expect(page.locator(".waiting").last).to_contain_text("the server is busy")
    expect(page.locator(".reading")).to_have_text(["Yes."] * 4)


def test_a_message_waits_in_sight_and_a_double_click_does_not_stop_it(page, actor):
    actor.process.send_signal(signal.SIGSTOP)
    try:
        send(page, "Never mind", wait=False)
        button(page, "Stop").click()
        expect(page.locator("#prompt")).to_have_value("Never mind")
        page.locator("#prompt").fill("Anyone there?")
        page.locator("#prompt").click()
        button(page, "Send").dblclick()
        expect(page.locator(".asked")).to_have_text(["Anyone there?"])
        expect(page.get_by_text("Waiting for the server")).to_be_visible()
    finally:
        actor.process.send_signal(signal.SIGCONT)
    expect(page.locator(".reading")).to_have_text("Yes.")
    expect(page.locator(".waiting")).to_be_hidden()


@pytest.mark.filterwarnings("ignore:context_length 4096 is past")
def test_a_full_window_and_a_server_that_comes_back_changed(visit, actor_folder, toy, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port, script = probe.getsockname()[1], tmp_path / "script.json"

    def at_port(folder, name, window, script=None):
        flags = "--served-name", name, "--context-length", window, "--no-speculate"
        if not script:
            return serving(folder, *flags, port=port)
        options = {"env": {"SCRIPT": str(script)}, "launcher": [scripted_server.__file__]}
        return serving(folder, *flags, "--chat-template", TEMPLATE, port=port, **options)

    def says(reply):
        script.write_text(json.dumps([("", reply)]))

    questions = [f"Question {number}. " + "word " * 8 for number in range(6)]
    with at_port(actor_folder, "small", 256, script) as url:
        says("Yes.")
        page = ready(visit(url))
        page.get_by_label("System message").fill("Be brief.")
        chat(page, *questions)
        expect(page.locator(".reading")).to_have_text(["Yes."] * 6)
        note = page.locator(".dropped:visible").last
        expect(note).to_contain_text(re.compile(r"window is full: the oldest \d turns are left out, and the system"))
        left_out = int(re.search(r"\d", note.text_content())[0])
        assert [each in prompts_of(script)[-1] for each in questions] == [number >= left_out for number in range(6)]
        assert "Be brief." in prompts_of(script)[-1]

    with at_port(actor_folder, "small", 2048, script):
        says("ab " * 400)
        chat(page, "And now?")
        expect(page.locator("#notice")).to_have_text("The context window is now 2,048 tokens.")
        expect(page.locator(".speed").last).to_contain_text("512 tokens")
        assert all(each in prompts_of(script)[-1] for each in questions)

    with at_port(toy("mistral"), "other", 4096):
        configure(page, **GREEDY)
        press(page, "Continue")
        expect(page.locator("#notice")).to_have_text("The server now has other in place of small.")
        expect(page.get_by_role("alert")).to_contain_text("Another model wrote this reply")
        expect(page.locator(".speed").last).to_contain_text(re.compile("512 tokens.* small"))
        press(page, "Retry")
    turns = [each for question in questions for each in (user(question), {"role": "assistant", "content": "Yes."})]
    with tokenloom.load(toy("mistral"), threads=1, context_length=4096) as model:
        reply = model.generate([{"role": "system", "content": "Be brief."}, *turns, user("And now?")], **GREEDY)
    expect(page.get_by_role("status")).to_contain_text(reply.text)


def test_models_are_chosen_and_seeds_shown(visit, toy):
    with serving(toy("llama"), toy("gpt2"), "--served-name", "org/a", "--served-name", "<b>") as url:
        page = ready(visit(url))
        menu = page.get_by_label("Model", exact=True)
        expect(menu).to_have_value("org/a")
        configure(page, max_tokens=8)
        chat(page, "Hello")
        seed = int(re.search(r"seed (\d+)", page.locator(".speed").text_content())[1])
        with tokenloom.load(toy("llama"), threads=1) as model:
            reply = model.generate([user("Hello")], seed=seed, temperature=0.8, top_k=40, top_p=0.95, max_tokens=8)
        assert reply.text in page.get_by_role("status").text_content()

        menu.select_option("<b>")
        expect(page.locator("#no-template")).to_be_visible()
        chat(page, "Go on")
        expect(page.locator(".asked")).to_have_text(["Hello", "Go on"])
        expect(page.locator(".speed").first).to_contain_text("org/a")
        expect(reload(page).get_by_label("Model", exact=True)).to_have_value("<b>")

        page = ready(visit(url))
        page.get_by_label("Model", exact=True).select_option("<b>")
        expect(page.get_by_label("Completion")).to_be_checked()
        configure(page, **GREEDY)
        chat(page, "Hello")
        with tokenloom.load(toy("gpt2"), threads=1) as model:
            assert page.locator(".reply").text_content() == "Hello" + model.generate("Hello", **GREEDY).text


def test_a_picture_is_attached_kept_and_continued_from(visit, picture_toy, tmp_path, page):
    expect(button(page, "Attach a picture")).to_be_hidden()
    (path := tmp_path / "a.png").write_bytes(picture_toys.saved(picture := picture_toys.drawn(60, 40)))
    with tokenloom.load(picture_toy("smolvlm"), threads=1) as model:
        reply = model.generate(picture_toys.asking(picture, "What is it?"), logprobs=0, **GREEDY)
    with serving(picture_toy("smolvlm")) as url:
        page = ready(visit(url))
        expect(button(page, "Attach a picture")).to_be_visible()
        page.locator("#picture-files").set_input_files(path)
        expect(page.locator("#attached img")).to_have_count(1)
        page.locator("#prompt").evaluate(
            """box => {
                const files = [new File(["?"], "b.png", {type: "image/png"})];
                for (const [type, name] of [["drop", "dataTransfer"], ["paste", "clipboardData"]]) {
                    box.dispatchEvent(Object.assign(new Event(type), {[name]: {files, getData: () => ""}}));
                }
            }"""
        )
        button(page, "Remove picture 3").click()
        button(page, "Remove picture 2").click()
        eventually(lambda: stored(page).count("data:image/png") == 1)
        expect(reload(page).locator("#attached img")).to_have_js_property("naturalWidth", 60)
        configure(page, temperature=0, max_tokens=3)
        chat(page, "What is it?")
        expect(page.locator("#attached img")).to_have_count(0)
        press(reload(page), "Continue")
        expect(page.locator(".turn img")).to_have_count(1)
        expect(page.locator(".speed")).to_contain_text("6 tokens ·")
        assert reply.text in page.get_by_role("status").text_content()
        press(page, "Undo")
        press(page, "Undo")
        expect(page.locator("#attached img")).to_have_count(1)


@pytest.mark.skipif(not NGINX, reason="no nginx")
def test_behind_nginx_under_a_prefix(visit, start_rigged, tmp_path):
    with start_rigged("--api-key", "sesame", "--context-length", 4096) as url:
        location = f"location /llm/ {{ proxy_pass {url}/; proxy_set_header Host $http_host; }}"
        with nginx(f"server {{ listen 127.0.0.1:8080; {location} }}", tmp_path) as proxy:
            page = visit(f"{proxy}/llm/")
            page.get_by_label("API key").fill("sesame")
            page.keyboard.press("Enter")
            configure(ready(page), seed=rigged_server.SLOW, temperature=0, max_tokens=600)
            send(page, "Hello", wait=False)
            expect(page.locator(".speed")).to_contain_text("tokens/s")
            expect(page.locator(".reading")).not_to_be_empty()
            eventually(lambda: "logprob" in stored(page))

            # A reload hangs up, and what had come can be continued.
            expect(reload(page).locator(".speed")).to_contain_text("interrupted")
            eventually(lambda: metric(url, "requests_total", {"x-api-key": "sesame"}, status="499") == 1)
            count = int(page.locator(".speed").text_content().split()[0])
            configure(page, max_tokens=2)
            press(page, "Continue")
            expect(page.locator(".speed")).to_contain_text(f"{count + 2} tokens ·")
            open_file(page, DATA / "chat-version-1.json")
            expect(page.locator(".reading strong")).to_have_text("Coffee")


def edit_first(page, text):
    button(page, "Edit message").first.click()
    page.get_by_label("Edited text").fill(text)
    button(page, "Send again").click()


def expect_chats(page, *names):
    button(page, "Chats").click()
    expect(page.locator("#library")).to_be_visible()
    expect(titles(page)).to_have_text(list(names))
    button(page, "Close").click()


def test_storage_keeps_the_old_turns_until_an_edit_has_a_token(page, visit, actor):
    chat(page, "One", "Two", "Three")
    actor.process.send_signal(signal.SIGSTOP)
    try:
        edit_first(page, "First")
        expect(page.get_by_text("Waiting for the server")).to_be_visible()
        page.get_by_label("System message").fill("Be brief.")  # which saves, too
        expect_chats(page, "One")
        page.close()
    finally:
        actor.process.send_signal(signal.SIGCONT)
    expect(ready(visit(actor, beside=page)).locator(".asked")).to_have_text(["One", "Two", "Three"])


def test_storage_keeps_the_turns_that_an_edit_drops(page):
    chat(page, "One", "Two")
    press(page, "Retry")
    edit_first(page, "Undone")
    expect(page.get_by_role("status")).to_contain_text("Yes.")
    expect_chats(page, "Undone", "One")
    press(page, "Undo")
    eventually(lambda: stored(page).count('"title"') == 1)
    expect_chats(page, "One")

    edit_first(page, "First")
    eventually(lambda: "First" in stored(page))
    button(reload(page), "Chats").click()
    expect(titles(page)).to_have_text(["First", "One"])
    titles(page).last.click()
    expect(page.locator(".asked")).to_have_text(["One", "Two"])


def test_storage_keeps_each_completion(page):
    chat(switch_to(page, "Completion"), "One", "Two", "Three")
    expect_chats(reload(page), "Three", "Two", "One")


def test_storage_keeps_a_system_message_from_a_stale_tab(page, visit, actor):
    chat(page, "Shared")
    other = ready(visit(actor, beside=page))
    other.get_by_label("System message").fill("Be brief.")
    expect_chats(other, "Shared")
    other.close()
    expect(reload(page).get_by_label("System message")).to_have_value("Be brief.")
    chat(page, "More")
    assert "Be brief." in actor.prompts()[-1]


def test_storage_keeps_another_tabs_draft(page, visit, actor):
    page.locator("#prompt").fill("Mine")
    other = ready(visit(actor, beside=page))
    other.locator("#prompt").fill("Theirs")
    other.close()
    eventually(lambda: "Theirs" in stored(page))
    configure(page, temperature=0.25)
    press(page, "Send")
    new = ready(visit(actor, beside=page))
    expect(new.locator("#prompt")).to_have_value("Theirs")
    expect(new.get_by_label("Temperature")).to_have_value("0.25")
    new.locator("#prompt").fill("")
    assert "Theirs" not in stored(new)


@pytest.mark.parametrize("storage", ["localStorage", "sessionStorage"])
def test_storage_that_is_full_is_reported(page, storage):
    page.evaluate(
        """name => {
            for (let size = 2 ** 22, count = 0; size >= 1; ) {
                try { window[name].setItem(count++, "x".repeat(size)); } catch { size /= 2; }
            }
        }""",
        storage,
    )
    page.locator("#prompt").fill("A draft. " * 20)
    expect(page.get_by_role("alert")).to_contain_text("storage is full")


def test_storage_forgets_a_deleted_chat_in_every_tab(page, visit, actor):
    chat(page, "Apples")
    press(page, "New")
    chat(page, "Pears")
    other = ready(visit(actor, beside=page))
    button(other, "Chats").click()
    for name in ("Apples", "Pears"):
        button(other, f"Delete {name}").click()
    page.bring_to_front()
    expect(page.locator("#notice")).to_contain_text("deleted in another tab")
    chat(page, "Plums")
    expect_chats(page, "Plums")
    assert not re.search("Apples|Pears", stored(page))


@pytest.mark.skipif(not NGINX, reason="no nginx")
def test_storage_keeps_a_key_to_its_prefix(visit, start_rigged, tmp_path):
    with start_rigged("--api-key", "sesame") as url:
        passed = f"{{ proxy_pass {url}/; proxy_set_header Host $http_host; }}"
        places = f"location /a/ {passed} location /a/b/ {passed}"
        with nginx(f"server {{ listen 127.0.0.1:8080; {places} }}", tmp_path) as proxy:
            page = visit(f"{proxy}/a/")
            page.get_by_label("API key").fill("sesame")
            page.keyboard.press("Enter")
            ready(page).goto(f"{proxy}/a/b/")
            expect(page.get_by_label("API key")).to_be_focused()
            expect(page.locator("#key-note")).to_contain_text("only while this tab is open")
