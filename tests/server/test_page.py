"""The web page, in headless Chromium, against a started server. The library gives the expected tokens."""

import json
import math
import re
import shutil
from pathlib import Path

import pytest
from support.server import serving

import tokenloom

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
LOOPBACK_ONLY = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
PATIENCE = 30_000
QUESTION = [{"role": "user", "content": "Why is the sky blue?"}]
SAMPLING = {"temperature": 0.9, "top_k": 4, "top_p": 0.98, "min_p": 0.02, "repetition_penalty": 1.1, "seed": 5}
SAMPLING |= {"max_tokens": 20}
LABELS = ["Temperature", "Top-k", "Top-p", "Min-p", "Repetition penalty", "Seed", "Most new tokens"]

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on the PATH")


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PATIENCE)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=[*QUIET, LOOPBACK_ONLY])


@pytest.fixture(scope="module")
def server(smol_folder):
    with serving(smol_folder, "--bits", 8, "--context-length", 2048) as url:
        yield url


@pytest.fixture(scope="module")
def library(smol_folder):
    with tokenloom.load(smol_folder, bits=8, threads=1) as model:
        yield model


@pytest.fixture
def visit(browser):
    """Opens the page. A script error, a breach of the content policy or a request elsewhere fails the test."""
    problems = []

    def visit(url, **options):
        page = browser.new_page(**options)
        page.on("pageerror", problems.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and problems.append(line.text))
        page.on("request", lambda request: request.url.startswith(url) or problems.append(request.url))
        page.goto(url)
        return page

    yield visit
    for context in browser.contexts:
        context.close()
    assert not problems


@pytest.fixture
def page(visit, server):
    return ready(visit(server))


def ready(page):
    expect(page.locator("#model")).not_to_be_empty()
    return page


def configure(page, **options):
    for name, label in zip(SAMPLING, LABELS, strict=True):
        if name in options:
            page.get_by_label(label, exact=True).fill(str(options[name]))


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def settle(page):
    expect(button(page, "Send")).to_be_visible()


def send(page, text, wait=True):
    page.locator("#prompt").fill(text)
    page.locator("#prompt").press("Enter")
    if wait:
        settle(page)


def tokens(page):
    return page.locator(".reply").last.locator(".token")


def texts(reply):
    return [token.text for token in reply.tokens]


def listed(page, title):
    rows = page.get_by_role("list", name=title).get_by_role("button")
    return rows.evaluate_all("rows => rows.map(row => [row.title, row.querySelector('progress').value])")


def rewrite_requests(page, **changes):
    """Sets options that the page has no control for."""

    def rewrite(route):
        route.continue_(post_data=json.dumps(route.request.post_data_json | changes))

    page.route("**/v1/completions", rewrite)


def test_a_chat_is_the_librarys_with_its_probabilities(page, library):
    expect(page.get_by_label("Top-k")).to_have_value("40")
    messages = [{"role": "system", "content": "Answer in one word."}, {"role": "user", "content": "Name a colour."}]
    configure(page, **SAMPLING | {"max_tokens": 60})
    page.get_by_label("System message").fill(messages[0]["content"])
    send(page, messages[1]["content"])
    first = library.generate(messages, logprobs=0, **SAMPLING | {"max_tokens": 60})
    assert first.finish_reason == "stop"
    assert tokens(page).all_text_contents() == texts(first)
    expect(tokens(page).last).to_contain_class("special")
    expect(button(page, "Continue")).to_be_hidden()

    configure(page, max_tokens=20)
    with page.expect_request("**/v1/completions") as sent:
        send(page, "Why that one?")
    messages += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "Why that one?"}]
    assert sent.value.post_data_json.items() >= (SAMPLING | {"prompt": library.encode(messages)}).items()
    second = library.generate(messages, logprobs=0, **SAMPLING)
    assert tokens(page).all_text_contents() == texts(second)
    bands = ["rare", "unlikely", "fair", "likely"]
    expected = [bands[sum(math.exp(token.logprob) >= edge for edge in (0.1, 0.3, 0.7))] for token in second.tokens]
    assert tokens(page).evaluate_all("spans => spans.map(span => span.dataset.band)") == expected
    expect(page.locator(".speed").last).to_have_text(re.compile(rf"{len(expected)} tokens · [\d.]+ tokens/s · first"))
    expect(page.get_by_role("status")).to_contain_text(second.text)


def test_choosing_a_candidate_continues_from_it(page, library):
    configure(page, **SAMPLING)
    send(page, QUESTION[0]["content"])
    reply = library.generate(QUESTION, logprobs=8, **SAMPLING)
    tokens(page).nth(6).click()
    token = reply.tokens[6]
    assert len(token.sampled_from) < len(token.top)
    for title, candidates in (("likeliest", token.top), ("After the sampler", token.sampled_from)):
        names, shares = zip(*listed(page, title), strict=True)
        assert list(names) == [f"{each.text.replace(' ', '·')} (id {each.id})" for each in candidates]
        assert shares == pytest.approx([math.exp(each.logprob) for each in candidates])

    other = next(each for each in token.sampled_from if each.id != token.id)
    ids = [*library.encode(QUESTION), *reply.token_ids[:6], other.id]
    with page.expect_request(lambda request: request.post_data_json.get("stream")) as sent:
        page.locator("#left").get_by_title(f"(id {other.id})").click()
    settle(page)
    assert sent.value.post_data_json["prompt"] == ids
    rest = library.generate(ids, logprobs=0, **SAMPLING)
    assert tokens(page).all_text_contents() == [*texts(reply)[:6], other.text, *texts(rest)]
    own = next(each.logprob for each in token.top if each.id == other.id)
    expect(page.locator("#token-name")).to_contain_text(f"{math.exp(own):.1%}")

    button(page, "Undo").click()
    expect(tokens(page)).to_have_text(texts(reply))
    button(page, "New").click()
    expect(page.locator(".turn")).to_have_count(0)


def test_choosing_the_end_token_ends_the_reply(page):
    configure(page, temperature=0)
    send(page, "What is the capital of France?")
    before = tokens(page).all_text_contents()
    tokens(page).last.click()
    page.locator("#top").get_by_title("<|im_end|>").click()
    expect(tokens(page).last).to_contain_class("chosen")
    settle(page)
    assert tokens(page).all_text_contents() == before
    expect(button(page, "Continue")).to_be_hidden()


def test_the_keyboard_does_everything(page, library):
    press, selected = page.keyboard.press, page.locator("#token-facts")
    configure(page, **SAMPLING | {"max_tokens": 30})
    send(page, QUESTION[0]["content"])
    reply = page.get_by_role("group", name="Reply")
    for control in (button(page, "Retry"), button(page, "Continue"), reply):
        press("Shift+Tab")
        expect(control).to_be_focused()
    expect(reply).to_have_css("outline-style", "solid")
    for key, number in [("ArrowRight", 1), ("End", 30), ("ArrowRight", 30), ("ArrowLeft", 29), ("Home", 1)]:
        press(key)
        expect(selected).to_contain_text(f"Token {number} ·")
    first_line = page.locator(".selected").bounding_box()
    press("ArrowDown")
    box = page.locator(".selected").bounding_box()
    assert box["y"] + box["height"] > first_line["y"] + 2 * first_line["height"]
    press("ArrowUp")
    assert page.locator(".selected").bounding_box()["y"] == first_line["y"]
    press("Home")
    first = library.generate(QUESTION, logprobs=8, **SAMPLING | {"max_tokens": 1}).tokens[0]
    expect(page.get_by_role("status")).to_have_text(f"{first.text}, {math.exp(first.logprob):.1%}. Token 1.")

    press("Enter")
    expect(page.locator("#top [aria-current=true]")).to_be_focused()
    press("Escape")
    expect(reply).to_be_focused()
    for key in ["Enter", "ArrowRight", "ArrowLeft", *["ArrowDown"] * 9, "Enter"]:
        press(key)
    expect(page.locator(".chosen.selected")).to_have_text(first.top[-1].text)
    expect(reply).to_be_focused()
    press("Escape")
    expect(selected).to_be_hidden()


def test_stop_continue_and_retry(page, library):
    prompt = "1, 2, 3, 4, 5,"
    page.get_by_text("Completion").click()
    configure(page, temperature=0, max_tokens="")
    send(page, prompt, wait=False)
    expect(page.locator(".speed")).to_contain_text("tokens/s")
    button(page, "Stop").click()
    expect(page.locator(".speed")).to_contain_text("stopped")
    count = tokens(page).count()
    expected = texts(library.generate(prompt, temperature=0, max_tokens=count + 3, logprobs=0))

    configure(page, max_tokens=3)
    button(page, "Continue").click()
    expect(page.locator(".speed")).to_contain_text("reached the limit")
    assert page.locator(".reply").text_content() == prompt + "".join(expected)
    button(page, "Retry").click()
    expect(tokens(page)).to_have_text(expected[:3])


def test_output_is_text_and_characters_may_span_tokens(page, library):
    line = "<img src=x> <b>&amp;</b> 🦜\n"
    count = len(library.encode(line))
    page.get_by_text("Completion").click()
    configure(page, temperature=0, max_tokens=count)
    send(page, line * 5)
    assert "".join(tokens(page).all_text_contents()) == line
    expect(page.locator(".reply :not(div, span)")).to_have_count(0)

    tokens(page).filter(has_text="🦜").click()
    expect(page.locator("#token-facts")).to_contain_text(re.compile(r"part 1 of \d of 🦜"))
    expect(page.locator("#token-name")).to_contain_text("F0 9F")
    page.keyboard.press("ArrowRight")
    expect(page.locator("#token-facts")).to_contain_text("part 2 of")
    page.keyboard.press("End")
    expect(page.locator("#token-name")).to_contain_text("↵")

    configure(page, max_tokens=count - 2)
    send(page, line * 5)
    assert tokens(page).last.text_content().endswith("\ufffd")


def test_errors_are_shown_and_lose_no_text(page):
    too_long = "<b>word " * 1000
    send(page, too_long)
    expect(page.get_by_role("alert")).to_contain_text(re.compile("2,?048"))
    expect(page.locator("#prompt")).to_have_value(too_long)
    expect(page.locator(".turn")).to_have_count(0)

    configure(page, top_p=2)
    send(page, "Hi")
    expect(page.get_by_role("alert")).to_contain_text("Top-p")
    expect(page.get_by_label("Top-p")).to_be_focused()
    expect(page.locator("#prompt")).to_have_value("Hi")

    configure(page, top_p=1, max_tokens=2)
    send(page, "Hi")
    expect(tokens(page)).to_have_count(2)
    expect(page.locator("#error")).to_be_empty()


def test_a_long_reply_and_a_server_that_dies(visit, toy):
    with serving(toy("llama"), "--context-length", 100_000) as url:
        page = ready(visit(url))
        rewrite_requests(page, ignore_eos=True)
        configure(page, max_tokens=600, seed=1)
        send(page, "Hello")
        expect(page.locator(".speed")).to_contain_text("600 tokens")
        expect(button(page, "Retry")).to_be_in_viewport()

        configure(page, max_tokens="")
        send(page, "More", wait=False)
        expect(page.locator(".speed").nth(1)).to_contain_text("tokens/s")
    expect(page.get_by_role("alert")).to_contain_text("connection broke")
    expect(page.locator(".speed").last).to_contain_text("interrupted")
    send(page, "Still there?")
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    expect(page.locator("#prompt")).to_have_value("Still there?")
    expect(page.locator(".turn")).to_have_count(2)


def test_a_key_is_asked_for_and_a_base_model_only_completes(visit, toy):
    with serving(toy("gpt2"), "--api-key", "right") as url:
        page = visit(url)
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.press("Escape")
        expect(page.get_by_role("alert")).to_contain_text("needs a key")
        send(page, "Hello", wait=False)
        for key, note in (("wrong", "this tab"), ("right", "refused")):
            expect(page.get_by_role("dialog")).to_contain_text(note)
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
        expect(page.locator(".speed")).to_contain_text("first in")
        expect(page.get_by_label("Chat", exact=True)).to_be_disabled()
        page.reload()
        ready(page)
        assert page.context.storage_state() == {"cookies": [], "origins": []}


def contrast(*colours):
    """As WCAG defines it."""

    def luminance(colour):
        levels = [int(level) / 255 for level in re.findall(r"\d+", colour)]
        red, green, blue = (x / 12.92 if x <= 0.04045 else ((x + 0.055) / 1.055) ** 2.4 for x in levels)
        return 0.2126 * red + 0.7152 * green + 0.0722 * blue

    dark, light = sorted(map(luminance, colours))
    return (light + 0.05) / (dark + 0.05)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_fits_a_phone_and_the_legend_needs_no_colour(visit, server, scheme):
    page = ready(visit(server, viewport={"width": 320, "height": 640}, color_scheme=scheme, has_touch=True))
    button(page, "Settings").tap()
    configure(page, max_tokens=8, seed=1)
    page.locator("#prompt").fill("Repeat " + "x" * 80)
    button(page, "Send").tap()
    settle(page)
    tokens(page).first.tap()
    button(page, "Next token").tap()
    expect(page.locator("#token-facts")).to_contain_text("Token 2")
    for part in (".selected", "#top li:first-child", "#left li:first-child", "#send", "#show-settings"):
        expect(page.locator(part)).to_be_in_viewport(ratio=1)
    assert page.locator("html, main, aside").evaluate_all("all => all.every(e => e.scrollWidth <= e.clientWidth)")

    looks = page.locator("#legend .token").evaluate_all(
        """spans => spans.map(span => getComputedStyle(span))
            .map(s => [s.textDecorationLine + s.textDecorationStyle, s.color, s.backgroundColor])"""
    )
    assert len({underline for underline, *_ in looks}) == 4
    assert min(contrast(*colours) for _, *colours in looks) >= 7
    assert (contrast(looks[0][2], "rgb(0, 0, 0)") < 2) == (scheme == "dark")


def test_no_script_can_write_markup():
    scripts = list((Path(tokenloom.__file__).parent / "server" / "page").glob("*.js"))
    assert scripts
    assert not [path.name for path in scripts if re.search(r"HTML|document\.write|DOMParser", path.read_text())]


def test_one_of_several_models_is_chosen(visit, toy):
    with serving(toy("llama"), toy("gpt2"), "--served-name", "org/a", "--served-name", "<b>") as url:
        page = ready(visit(url))
        expect(page.get_by_label("Model", exact=True)).to_have_value("org/a")
        with page.expect_navigation():
            page.get_by_label("Model", exact=True).select_option("<b>")
        expect(page.locator("#no-template")).to_be_visible()
        configure(page, **SAMPLING)
        send(page, "Hello")
        with tokenloom.load(toy("gpt2"), threads=1) as model:
            reply = model.generate("Hello", **SAMPLING)
        assert page.locator(".reply").last.text_content() == "Hello" + reply.text
