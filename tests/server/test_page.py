"""The page's probability view, in a browser, against a started server. The library gives the expected tokens."""

import math
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect
from support.browsers import button, configure, ready, send, settle, switch_to, texts, tokens
from support.scripts import scripted
from support.server import serving

import tokenloom

QUESTION = [{"role": "user", "content": "Why is the sky blue?"}]
SAMPLING = {"temperature": 0.9, "top_k": 4, "top_p": 0.98, "min_p": 0.02, "repetition_penalty": 1.1, "seed": 5}
SAMPLING |= {"max_tokens": 20}


@pytest.fixture(scope="module")
def server(smol_folder):
    with serving(smol_folder, "--bits", 8, "--context-length", 2048) as url:
        yield url


@pytest.fixture(scope="module")
def library(smol_folder):
    with tokenloom.load(smol_folder, bits=8, threads=1) as model:
        yield model


@pytest.fixture
def page(visit, server):
    return switch_to(ready(visit(server)), "Probabilities")


def listed(page, title):
    rows = page.get_by_role("list", name=title).get_by_role("button")
    return rows.evaluate_all("rows => rows.map(row => [row.title, row.querySelector('progress').value])")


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
    send(page, "Why that one?")
    messages += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "Why that one?"}]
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
    page.locator("#left").get_by_title(f"(id {other.id})").click()
    settle(page)
    rest = library.generate(ids, logprobs=0, **SAMPLING)
    assert tokens(page).all_text_contents() == [*texts(reply)[:6], other.text, *texts(rest)]
    own = next(each.logprob for each in token.top if each.id == other.id)
    expect(page.locator("#token-name")).to_contain_text(f"{math.exp(own):.1%}")

    switch_to(page, "Reading")
    expect(page.locator(".reading")).to_have_text("".join([*texts(reply)[:6], other.text, rest.text]))

    button(page, "Undo").click()
    expect(page.locator("#prompt")).to_be_empty()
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
    buttons = [button(page, name) for name in ("Retry", "Continue", "Edit reply", "Copy reply")]
    for control in (page.get_by_role("radio", name="Probabilities"), *buttons, reply):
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
    switch_to(page, "Completion")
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
    switch_to(page, "Completion")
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


def test_a_long_reply_and_a_server_that_dies(visit, actor_folder, tmp_path):
    with scripted(actor_folder, tmp_path) as url:
        page = switch_to(ready(visit(url)), "Probabilities")
        url.says("A line.\n" * 20_000)
        configure(page, max_tokens=600)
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


def test_a_key_is_asked_for_and_not_stored(visit, toy):
    with serving(toy("llama"), "--api-key", "right") as url:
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
        settle(page)  # by when the reply is kept
        page.reload()
        ready(page)
        expect(page.locator(".reading")).to_have_attribute("aria-busy", "false")
        assert "right" not in page.evaluate("JSON.stringify(localStorage) + document.cookie")


def contrast(*colours):
    """As WCAG defines it."""

    def luminance(colour):
        levels = [int(level) / 255 for level in re.findall(r"\d+", colour)]
        red, green, blue = (x / 12.92 if x <= 0.04045 else ((x + 0.055) / 1.055) ** 2.4 for x in levels)
        return 0.2126 * red + 0.7152 * green + 0.0722 * blue

    dark, light = sorted(map(luminance, colours))
    return (light + 0.05) / (dark + 0.05)


@pytest.mark.parametrize(("scheme", "width", "height"), [("light", 320, 568), ("dark", 568, 320)])
def test_it_fits_a_phone_and_the_legend_needs_no_colour(visit, browser, server, scheme, width, height):
    page = ready(visit(server, viewport={"width": width, "height": height}, color_scheme=scheme))
    fits = "all => all.every(e => e.scrollWidth <= e.clientWidth)"
    button(page, "Settings").click()
    configure(page, max_tokens=8, seed=1)
    send(page, "Repeat " + "x" * 80)
    assert page.locator("html, header, main, footer").evaluate_all(fits)
    tokens(switch_to(page, "Probabilities")).first.click()
    button(page, "Next token").click()
    expect(page.locator("#token-facts")).to_contain_text("Token 2")
    for part in (".selected", "#top li:nth-child(2)", "#left li:first-child", "#send", "#show-settings"):
        expect(page.locator(part)).to_be_in_viewport(ratio=0.99)
    assert page.locator("html, header, main, aside, footer").evaluate_all(fits)
    assert page.locator("main").bounding_box()["height"] >= 120

    looks = page.locator("#legend .token").evaluate_all(
        """spans => spans.map(span => getComputedStyle(span))
            .map(s => [s.textDecorationLine + s.textDecorationStyle, s.color, s.backgroundColor])"""
    )
    assert len({underline for underline, *_ in looks}) == 4
    assert min(contrast(*colours) for _, *colours in looks) >= 7
    if browser.browser_type.name == "chromium":  # Firefox's driver cannot set the scheme
        assert (contrast(looks[0][2], "rgb(0, 0, 0)") < 2) == (scheme == "dark")


def test_no_script_can_write_markup():
    scripts = list((Path(tokenloom.__file__).parent / "server" / "page").glob("*.js"))
    assert scripts
    assert not [path.name for path in scripts if re.search(r"HTML|document\.write|DOMParser", path.read_text())]


def test_the_drawn_token_is_always_a_candidate(page, library):
    wild = SAMPLING | {"temperature": 5, "top_k": 0, "top_p": 1, "min_p": 0, "max_tokens": 1}
    (token,) = library.generate(QUESTION, logprobs=8, **wild).tokens
    assert token.id not in [each.id for each in token.top]
    configure(page, **wild)
    send(page, QUESTION[0]["content"])
    tokens(page).first.click()
    names, shares = zip(*listed(page, "likeliest"), strict=True)
    assert len(names) == 9
    assert names[-1].endswith(f"(id {token.id})")
    assert shares[-1] == pytest.approx(math.exp(token.logprob))
    expect(page.locator("#top button").last).to_have_attribute("aria-current", "true")


def test_a_double_tap_on_a_token_only_selects_it(visit, server):
    page = switch_to(ready(visit(server, viewport={"width": 360, "height": 640})), "Probabilities")
    button(page, "Settings").click()
    configure(page, temperature=0, max_tokens=12)
    send(page, "Count.\n" * 16)
    before = tokens(page).all_text_contents()
    # As on an iPhone, neither click says that it is a second one.
    second = (
        tokens(page)
        .nth(1)
        .evaluate(
            """token => {
            const {x, y} = token.getBoundingClientRect();
            const at = {bubbles: true, clientX: x + 4, clientY: y + 4, pointerType: "touch", detail: 1};
            const taps = [0, 1].map(() => [new PointerEvent("pointerdown", at), new PointerEvent("click", at)]);
            return taps.map((events) => {
                const target = document.elementFromPoint(at.clientX, at.clientY);
                events.forEach((event) => target.dispatchEvent(event));
                return Boolean(target.closest("#candidates button"));
            })[1];
        }"""
        )
    )
    assert second, "no candidate came under the finger"
    settle(page)
    expect(page.locator("#token-facts")).to_contain_text("Token 2")
    expect(page.locator(".chosen")).to_have_count(0)
    assert tokens(page).all_text_contents() == before
