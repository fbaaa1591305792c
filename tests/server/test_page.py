"""The page, in Chromium. `.ci/run` installs Debian's, with its driver."""

import shutil
from contextlib import closing

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys

from tests.server.scripts import TEMPLATE, answering, prompts_of
from tests.server.servers import MODEL, ThreadServer, wait_until

MARKUP = '<img src=x onerror="document.title=1"><b>é 🙂</b>'


@pytest.fixture(scope="module")
def server(tiny):
    http = {"api_key": ("sécret",), "root_path": "/llm"}
    with closing(ThreadServer(tiny("llama"), http=http, chat_template=TEMPLATE)) as own:
        yield own


@pytest.fixture(scope="module")
def browser():
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    assert chromium and driver, "Install them with `apt-get install chromium chromium-driver`."
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in ("headless", "no-sandbox", "disable-gpu", "disable-dev-shm-usage"):
        options.add_argument(f"--{flag}")
    # No name resolves, so the page works offline or not at all.
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    options.add_argument("--no-proxy-server")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as own:
        yield own


class Page:
    def __init__(self, browser):
        self.browser = browser

    def __getitem__(self, selector):
        return self.browser.find_element(By.CSS_SELECTOR, selector)

    def text(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((e) => e.innerText)"
        return "\n".join(self.browser.execute_script(script, selector))

    def enter(self, selector, text):
        wait_until(self[selector].is_displayed)
        self[selector].send_keys(text, Keys.ENTER)

    def ask(self, text):
        self.enter("#message", text)
        wait_until(lambda: self.text("#send") == "Send")
        return self.text(".assistant:last-child")


@pytest.fixture
def page(server, browser):
    browser.get(f"{server.url}/llm")
    page = Page(browser)
    page.enter("#key", "sécret")
    wait_until(page["#home"].is_displayed)
    yield page
    browser.execute_script("sessionStorage.clear()")
    assert [each for each in browser.get_log("browser") if each["source"] != "network"] == []


def test_without_the_key_it_shows_nothing(server, browser):
    browser.get(server.url)
    page = Page(browser)
    page.enter("#key", "wrong")
    wait_until(lambda: page.text("#status") == "That is not this server's key.")
    assert page["#key"].is_displayed()
    assert MODEL not in browser.page_source and not page.text("#ledger")


def test_a_conversation_is_shown_as_text_and_remembered(server, page):
    with answering(server, MARKUP, "Two", "Three"), prompts_of(server) as prompts:
        assert page.ask("<i>One</i>").startswith(MARKUP)
        assert page.text(".user") == "<i>One</i>"
        assert not page.browser.find_elements(By.CSS_SELECTOR, "#log :is(img, b, i)")
        page.ask("Again")
        page["#clear"].click()
        page.ask("Anew")
    assert prompts[1:] == [
        f"user:<i>One</i>|assistant:{MARKUP}|user:Again|assistant:",
        "user:Anew|assistant:",
    ]
    assert (page.browser.title, page.text("#model")) == ("snugllm", MODEL)


def test_a_full_context_forgets_and_too_long_a_message_is_handed_back(server, page):
    def paste(text):
        page.browser.execute_script("arguments[0].value = arguments[1]", page["#message"], text)
        return page.ask("")

    with answering(server, "One", "Two", "Two"), prompts_of(server) as prompts:
        paste("1" * 300)
        assert "oldest turns are forgotten" in paste("2" * 300)
    assert prompts[1] == f"user:{'2' * 300}|assistant:"
    assert "maximum context length" in paste("3" * 600)
    assert page["#message"].get_property("value") == "3" * 600


def test_stop_ends_the_work(server, page):
    with server.stepping() as gate:
        page.enter("#message", "Hi")
        gate.reached.wait()
        page["#send"].click()
        wait_until(lambda: page.text(".assistant small") == "Stopped.")
        wait_until(lambda: server.service.queue.num_requests == 0)


def test_the_ledger_follows_the_server(server, page):
    wait_until(lambda: "weights" in page.text("#ledger") and "KV cache" in page.text("#ledger"))
    assert "in use" in page.text("#total")
    with server.service.queue.admit() as ticket:
        ticket.reserve(3 << 20)
        wait_until(lambda: "queued requests\n3.05 MiB of" in page.text("#ledger"))
    wait_until(lambda: "queued requests\n0 B of" in page.text("#ledger"))


def test_the_docs_list_each_route_with_its_fields(page):
    page["#to-docs"].click()
    wait_until(lambda: "POST /v1/messages\n" in page.text("#routes summary"))
    page.browser.find_element(By.XPATH, "//summary[.='POST /v1/messages']").click()
    assert "max_tokens\tinteger\trequired" in page.text("#routes details[open]")
