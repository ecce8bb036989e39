"""Opens the server's page in headless Chromium, and with --full in Firefox, and uses it as a person would."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

PATIENCE = 30_000
LABELS = {"temperature": "Temperature", "top_k": "Top-k", "top_p": "Top-p", "min_p": "Min-p", "seed": "Seed"}
LABELS |= {"repetition_penalty": "Repetition penalty", "max_tokens": "Most new tokens"}

# Neither browser may look up a name, or report to its makers.
_CHROMIUM_FLAGS = [
    *("--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_FIREFOX_PREFERENCES = {
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "toolkit.telemetry.enabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
}


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser(request):
    if request.param == "firefox" and not request.config.getoption("full"):
        pytest.skip("needs --full")
    if not (path := shutil.which(request.param) or shutil.which(f"{request.param}-browser")):
        pytest.skip(f"{request.param} is not on the PATH")
    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as driver:
        if request.param == "chromium":
            launched = driver.chromium.launch(executable_path=path, args=_CHROMIUM_FLAGS)
        else:  # this channel drives Mozilla's own build, through WebDriver BiDi
            options = {"channel": "moz-firefox", "firefox_user_prefs": _FIREFOX_PREFERENCES}
            launched = driver.firefox.launch(executable_path=path, **options)
        yield launched
        launched.close()


@pytest.fixture
def visit(browser):
    """Opens the page, in a new profile or `beside` another tab, and says yes to what it asks to confirm.

    A script error, a breach of the content policy or a request elsewhere fails the test.
    """
    problems = []

    def visit(url, beside=None, **options):
        page = (beside.context if beside else browser.new_context(**options)).new_page()
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda line: "Security Policy" in line.text.replace("-", " ") and problems.append(line.text))
        page.on("request", lambda sent: sent.url.startswith((url, "data:", "blob:")) or problems.append(sent.url))
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto(url)
        return page

    yield visit
    for context in browser.contexts:
        context.close()
    assert not problems


def ready(page):
    expect(page.locator("#model")).not_to_be_empty()
    return page


def reload(page):
    page.reload()
    return ready(page)


def configure(page, **options):
    for name, value in options.items():
        page.get_by_label(LABELS[name], exact=True).fill(str(value))


def switch_to(page, name):
    """Picks a mode or a view."""
    page.locator(".switch").get_by_text(name).click()
    return page


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def settle(page):
    expect(button(page, "Send")).to_be_visible()


def send(page, text, wait=True):
    page.locator("#prompt").fill(text)
    page.locator("#prompt").press("Control+Enter")
    if wait:
        settle(page)


def press(page, name):
    """Clicks the last button of that name, and waits for the reply that it starts."""
    button(page, name).last.click()
    settle(page)


def tokens(page):
    return page.locator(".reply").last.locator(".token")


def texts(reply):
    return [token.text for token in reply.tokens]


def clipboard(page):
    """What pasting into the empty message box gives."""
    box = page.locator("#prompt")
    box.fill("")
    box.press("Control+v")
    expect(box).not_to_be_empty()
    return box.input_value()
