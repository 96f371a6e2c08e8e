"""The server's page, in headless Chromium."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from ggsteer import Vector
from serving import serving
from tiny import random_vector

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
MARKUP = "<img src=x onerror=alert(1)>"
pytestmark = pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="Chromium is not installed")
expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM) as launched:
        yield launched


@pytest.fixture(scope="module")
def server(checkpoint, tmp_path_factory):
    file = tmp_path_factory.mktemp("page") / "up.gguf"
    random_vector(1, scale=1).described(sentence=MARKUP).save(file)
    with serving("-m", f"{checkpoint}:F16", "--vector", file, "--api-key", "secret") as running:
        yield running


@pytest.fixture
def page(browser, server):
    faults, fetched = [], []
    with browser.new_page() as opened:
        opened.on("pageerror", lambda fault: faults.append(fault))
        opened.on("request", lambda request: fetched.append(request.url))
        opened.goto(server.url)
        opened.get_by_label("API key").fill("secret")
        opened.keyboard.press("Enter")
        expect(opened.get_by_role("slider", name="up")).to_be_visible()
        yield opened
    assert not faults and all(url.startswith(server.url) for url in fetched)


def test_a_steered_chat_by_keyboard(page):
    page.get_by_role("slider", name="up").press("End")
    page.get_by_label("Colour by").select_option("anger")
    page.get_by_label("Message").fill(MARKUP)
    page.keyboard.press("Enter")
    expect(page.locator(".reply h3")).to_have_text(["up +1.00", "unsteered"])
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    steered, plain = page.locator(".reply p").all_text_contents()
    assert steered != plain and page.locator(".reply span[title^=anger]").count() > 1
    assert page.locator(".question").text_content() == MARKUP and page.locator("img").count() == 0


def test_a_refusal_is_shown_and_the_message_is_kept(page):
    page.get_by_label("Message").fill("a" * 3000)
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("tokens")
    expect(page.get_by_label("Message")).to_have_value("a" * 3000)


def test_the_lens_on_a_narrow_dark_window(page):
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 360, "height": 700})
    page.get_by_role("button", name="Lens").click()
    page.get_by_label("Text to look at").press("Enter")
    expect(page.locator("#grid tbody tr")).to_have_count(7)
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_a_new_dial(page, tmp_path):
    page.route("**/v1/dials", lambda route: route.continue_(post_data={**route.request.post_data_json, "effort": 0.1}))
    page.get_by_label("New dial").fill("Be bold.")
    page.keyboard.press("Enter")
    expect(page.get_by_role("progressbar")).to_be_visible()
    expect(page.get_by_role("slider", name="be-bold")).to_have_value("1")
    with page.expect_download() as download:
        page.get_by_label("Download be-bold").click()
    download.value.save_as(tmp_path / "v.gguf")
    assert Vector.load(tmp_path / "v.gguf").metadata.sentence == "Be bold."
