"""The server's page, in headless Chromium."""

import json
import os
import re
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from common import free_port
from ggsteer import Vector
from serving import serving
from tiny import llama_config, random_vector, write_checkpoint

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
MARKUP = "<img src=x onerror=alert(1)>"
LONG_NAME = "a-dial-with-a-name-that-is-much-longer-than-the-panel-is-wide"
CHAT = "**/v1/chat/completions"
LETTERS = {"logit_bias": dict.fromkeys(range(70, 80), 100), "temperature": 0, "max_tokens": 12}
pytestmark = pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="Chromium is not installed")
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM) as launched:
        yield launched


@pytest.fixture(scope="module")
def options(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    random_vector(1, scale=1).described(sentence=MARKUP).save(folder / "up.gguf")
    random_vector(2).described(lowest=-0.5, highest=1.5).save(folder / f"{LONG_NAME}.gguf")
    return ["-m", f"{checkpoint}:F16", *(part for file in folder.iterdir() for part in ("--vector", file))]


@pytest.fixture(scope="module")
def server(options):
    with serving(*options) as running:
        yield running


@contextmanager
def opened(browser, url, **device):
    """Replies are a few letters long. `page.asked` has each request for one, and `page.more` changes them."""
    faults, fetched = [], []

    def shorten(route):
        page.asked.append(route.request.post_data_json)
        route.continue_(post_data=route.request.post_data_json | page.more)

    with browser.new_context(permissions=["clipboard-read", "clipboard-write"], **device) as context:
        page = context.new_page()
        page.asked, page.more = [], LETTERS
        page.on("pageerror", lambda fault: faults.append(fault))
        page.on("request", lambda request: fetched.append(request.url))
        page.on("dialog", lambda dialog: dialog.accept())
        page.route(CHAT, shorten)
        page.goto(url)
        yield page
    assert not faults and all(each.startswith(url) for each in fetched)


@pytest.fixture
def page(browser, server):
    with opened(browser, server.url) as page:
        expect(slider(page)).to_be_visible()
        yield page


def slider(page, name="up"):
    return page.get_by_role("slider", name=name, exact=True)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def settled(page):
    expect(page.locator("#log")).to_have_attribute("aria-busy", "false")
    expect(page.locator("[aria-busy=true]")).to_have_count(0)
    return [text.strip() for text in page.locator(".text").all_text_contents()]


def send(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    with page.expect_request(CHAT):
        page.keyboard.press("Enter")
    return settled(page)


def events(*deltas):
    choices = [*({"delta": delta, "finish_reason": None} for delta in deltas), {"delta": {}, "finish_reason": "stop"}]
    return "".join(f"data: {json.dumps({'choices': [each]})}\n\n" for each in choices) + "data: [DONE]\n\n"


def test_a_steered_chat_by_keyboard(page):
    expect(page.get_by_label("Message", exact=True)).to_be_focused()
    slider(page).press("End")
    page.get_by_label("Colour by").select_option("anger")
    steered, plain = send(page, MARKUP)
    expect(page.locator(".reply h3")).to_have_text(["up +1.00", "unsteered"])
    assert steered != plain and page.locator(".reply span[title^=anger]").count() == 24
    expect(page.locator(".legend").first).to_have_text("anger: absentunclearpresent")
    assert page.locator(".question").text_content() == MARKUP and page.locator("img").count() == 0
    expect(page.get_by_label("Message", exact=True)).to_be_focused()
    slider(page).press("0")
    expect(slider(page)).to_have_value("0")


def test_a_comparison_that_begins_midway_has_an_unsteered_history(page):
    expected = [send(page, "One")[0], send(page, "Two")[1]]
    press(page, "New chat")
    page.get_by_label("Show unsteered too").uncheck()
    slider(page).press("End")
    (steered,) = send(page, "One")
    page.get_by_label("Show unsteered too").check()
    assert send(page, "Two")[1::2] == expected and steered != expected[0]
    last_plain = [asked for asked in page.asked if not asked["steer"]][-1]
    assert [message["content"] for message in last_plain["messages"]] == ["One", expected[0], "Two"]


def test_a_cut_reply_is_marked_and_can_be_continued_retried_and_edited(page):
    (short,) = send(page, "One")
    expect(page.get_by_text("Cut off at the token limit.")).to_be_visible()
    press(page, "Continue")
    expect(page.locator(".text")).to_have_text(re.compile(f"^{short}\\w{{12}}\\s*$"))
    slider(page).press("End")
    with page.expect_request(CHAT):
        press(page, "Retry")
    assert settled(page)[1] == short and len(page.asked) == 4
    send(page, "Two")
    page.get_by_role("button", name="Edit").first.click()
    page.keyboard.type("!")
    page.keyboard.press("Enter")
    expect(page.locator(".question")).to_have_count(1)
    assert sorted(page.get_by_label("Chats").locator("option").all_text_contents()) in (
        ["!One", "One"],
        ["One", "One!"],
    )


def test_markdown_is_rendered_and_never_fetches_or_runs(page):
    text = f"**bold** ![a](/steal) [b](javascript:alert(1)) {MARKUP}\n\n```py\nx = '<b>'\n```"
    page.route(CHAT, lambda route: route.fulfill(body=events({"reasoning_content": "Hm."}, {"content": text})))
    send(page, "Hi")
    expect(page.locator(".text strong")).to_have_text("bold")
    assert page.locator(".text img, .text b, .text a[href^=javascript]").count() == 0
    expect(page.get_by_text("Hm.")).to_be_hidden()
    page.get_by_text("Reasoning").click()
    expect(page.get_by_text("Hm.")).to_be_visible()
    expect(page.get_by_role("button", name="Continue")).to_be_hidden()
    for label, copied in [("Copy the code", "x = '<b>'\n"), ("Copy the reply", text)]:
        press(page, label)
        expect(page.get_by_label(label)).to_have_text("Copied")
        assert page.evaluate("navigator.clipboard.readText()") == copied


def test_a_double_click_on_send_does_not_stop_the_reply(page):
    page.more = {"ignore_eos": True, "max_tokens": 300}
    page.get_by_label("Message", exact=True).fill("Hi")
    page.get_by_role("button", name="Send").dblclick(delay=30)
    expect(page.get_by_text("Cut off at the token limit.")).to_be_visible()
    assert len(page.asked) == 1


def test_a_draft_stays_with_its_chat(page):
    send(page, "One")
    page.get_by_label("Message", exact=True).fill("Unsent")
    press(page, "New chat")
    page.get_by_label("Chats").select_option(label="One")
    expect(page.get_by_label("Message", exact=True)).to_have_value("Unsent")


def test_a_refusal_is_shown_and_the_message_is_kept(page):
    send(page, "a" * 3000)
    expect(page.get_by_role("alert")).to_contain_text("start a new chat")
    expect(page.get_by_label("Message", exact=True)).to_have_value("a" * 3000)


def test_chats_and_dials_outlast_a_lost_connection_and_a_restart(browser, options, tmp_path):
    port, room = free_port(), 2**16  # so that a reply cannot end before the server is killed
    roomy = write_checkpoint(tmp_path, config=llama_config(max_position_embeddings=room))
    options = [*options, "-m", f"{roomy}:F16", "-c", room]
    with serving(*options, "--port", port, killed=True) as first, opened(browser, first.url) as page:
        slider(page).press("End")
        replies = send(page, "One")
        press(page, "New chat")
        slider(page).press("0")
        page.more = LETTERS | {"ignore_eos": True, "max_tokens": room}
        page.get_by_label("Message", exact=True).fill("Two")
        page.keyboard.press("Enter")
        page.locator(".text:not(:empty)").wait_for()
        first.process.kill()
        expect(page.get_by_role("alert")).to_contain_text("connection to the server was lost")
        expect(page.get_by_text("Stopped before the end.")).to_be_visible()
        page.get_by_label("Message", exact=True).fill("Three")
        page.keyboard.press("Enter")
        expect(page.get_by_label("Message", exact=True)).to_have_value("Three")
        with serving(*options, "--port", port):
            page.reload()
            expect(page.locator(".question")).to_have_text(["Two"])
            expect(page.get_by_label("Message", exact=True)).to_have_value("Three")
            page.get_by_label("Chats").select_option(label="One")
            expect(page.locator(".text")).to_have_text(replies)
            expect(slider(page)).to_have_value("1")
            press(page, "Delete this chat")
            expect(page.get_by_label("Chats").locator("option")).to_have_text(["Two"])


def test_a_wrong_key_never_leaves_the_user_stuck(browser, options):
    with serving(*options, "--api-key", "it's-secret") as server, opened(browser, server.url) as page:
        for key, answer in [("wrong", "did not accept"), ("sécret", "only ASCII")]:
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
            expect(page.get_by_role("dialog")).to_contain_text(answer)
        page.keyboard.press("Escape")
        press(page, "Enter key")
        page.get_by_label("API key").fill(" “it’s-secret” ")
        page.keyboard.press("Enter")
        expect(slider(page)).to_be_visible()


def test_on_a_dark_phone(browser, server):
    phone = {"viewport": {"width": 360, "height": 700}, "is_mobile": True, "has_touch": True, "color_scheme": "dark"}
    with opened(browser, server.url, **phone) as page:
        page.get_by_text("Dials", exact=True).tap()
        name, track = page.get_by_text(LONG_NAME), slider(page, LONG_NAME)
        assert name.evaluate("label => label.scrollWidth <= label.clientWidth") and track.bounding_box()["height"] >= 40
        zero = track.evaluate("input => parseFloat(getComputedStyle(input.parentNode, '::before').left)")
        assert zero / track.bounding_box()["width"] == pytest.approx(0.25, abs=0.02)
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(22, 24, 29)"
        press(page, "Lens")
        page.get_by_label("Text to look at").fill("a" * 59)
        press(page, "Look")
        expect(page.get_by_text("Tokens 37 to 60 of 60")).to_be_visible()
        press(page, "Earlier")
        expect(page.get_by_text("Tokens 13 to 36 of 60")).to_be_visible()
        expect(page.locator("#grid tbody tr")).to_have_count(7)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


def train(page, effort):
    def with_effort(route):
        body = route.request.post_data_json
        route.continue_(post_data=body and body | {"effort": effort})

    page.route("**/v1/dials", with_effort)
    page.get_by_label("New dial").fill("Be bold.")
    page.keyboard.press("Enter")


def test_a_dial_is_trained_downloaded_renamed_and_deleted(page, tmp_path):
    train(page, 0.1)
    expect(page.get_by_role("progressbar")).to_be_visible()
    expect(slider(page, "be-bold")).to_have_value("1")
    press(page, "More for be-bold")
    page.get_by_label("Name", exact=True).fill("up")
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text("already")
    page.get_by_label("Name", exact=True).fill("Brave")
    page.keyboard.press("Enter")
    expect(slider(page, "brave")).to_be_focused()
    expect(slider(page, "brave")).to_have_value("1")
    press(page, "More for brave")
    with page.expect_download() as download:
        press(page, "Download")
    download.value.save_as(tmp_path / "v.gguf")
    assert Vector.load(tmp_path / "v.gguf").metadata.sentence == "Be bold."
    press(page, "More for brave")
    press(page, "Delete")
    expect(slider(page, "brave")).to_have_count(0)


def test_a_training_tells_the_time_left_and_can_be_cancelled(page):
    train(page, 4)
    expect(page.locator("#left")).to_contain_text("about")
    page.reload()
    press(page, "Cancel")
    expect(page.get_by_text("be-bold is cancelled.")).to_be_visible()
    expect(page.get_by_role("button", name="Train")).to_be_enabled()


def test_a_failed_training_says_why(browser, gguf_of):
    with serving("-m", gguf_of("llama"), "-c", "64") as server, opened(browser, server.url) as page:
        expect(page.locator("#recipes")).to_be_visible()
        train(page, 0.1)
        expect(page.get_by_role("alert")).to_contain_text("be-bold could not be trained: The model reads 1 to 64")
        expect(page.get_by_label("New dial")).to_have_value("Be bold.")
