"""report.html in a real Chromium."""

import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import sync_playwright

from regrad_bench.records import Footprint, Memory
from regrad_bench.report.html import render_html

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="no chromium on PATH")


@pytest.fixture(scope="module")
def tab():
    with sync_playwright() as playwright:  # which turns off background networking itself
        browser = playwright.chromium.launch(
            executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"]
        )
        yield browser.new_page()
        browser.close()


@pytest.fixture
def page(tab, tmp_path, make_record):
    def with_peak(keep, megabytes, **cell):
        memory = Memory(Footprint(1, 1), Footprint(int(megabytes * 1e6), 1))
        return replace(make_record(keep, **cell), memory=memory)

    records = [
        with_peak(0.5, 900, model="vgg"),
        make_record(0.1, measures=["speed"], model="vgg", method="hooks"),
        with_peak(0.05, 1200, method="hooks"),
        with_peak(0.25, 85),
        make_record(status="error", reason="out of memory"),
    ]
    (tmp_path / "report.html").write_text(render_html(records, {}, tmp_path), encoding="utf-8")
    tab.goto((tmp_path / "report.html").as_uri())
    return tab


def column(page, name):
    index = page.locator("#results th").all_text_contents().index(name)
    return page.locator(f"#results tr:visible td:nth-child({index + 1})").all_text_contents()


def test_numbers_sort_as_numbers_by_keyboard_with_the_missing_last(page):
    page.get_by_role("button", name="peak, MB", exact=True).focus()
    for key, order, expected in [
        ("Enter", ["ascending"], ["85.0", "900.0", "1,200.0", "–"]),
        ("Space", ["descending"], ["1,200.0", "900.0", "85.0", "–"]),
        ("Enter", [], ["900.0", "–", "1,200.0", "85.0"]),
    ]:
        page.keyboard.press(key)
        assert column(page, "peak, MB") == expected
        assert [th.get_attribute("aria-sort") for th in page.locator("[aria-sort]").all()] == order


def test_signed_numbers_and_those_inside_words_sort_by_value(page):
    page.locator("#results").get_by_role("button", name="rule").click()
    assert column(page, "rule") == [f"topk:keep={keep}" for keep in (0.05, 0.1, 0.25, 0.5)]
    page.get_by_role("button", name="change, points").click()
    assert column(page, "change, points") == ["-17.5", "-7.5", "+5.0", "–"]


def test_the_filter_is_reached_by_tab_and_acts_on_its_own_table(page):
    for _ in range(page.get_by_role("link").count() + 1):
        page.keyboard.press("Tab")
    page.keyboard.type("VGG -hooks")
    assert column(page, "rule") == ["topk:keep=0.5"]
    assert page.locator("#results output").text_content() == "1 of 4 rows"
    assert page.get_by_text("out of memory").is_visible()
    page.get_by_label("Filter Results").fill("")
    assert len(column(page, "rule")) == 4


def test_alone_in_a_folder_it_shows_its_figures_and_hostile_names_as_text(
    tab, hostile_run, hostile, tmp_path
):
    address = shutil.copy(hostile_run / "report.html", tmp_path / "sent.html").as_uri()
    requests, complaints = [], []
    tab.on("request", lambda request: requests.append(request.url))
    tab.on("console", lambda message: complaints.append(message.text))
    tab.on("pageerror", lambda error: complaints.append(error))
    tab.goto(address)
    assert (requests, complaints) == ([address], [])
    assert tab.evaluate("Array.from(document.images, image => image.naturalWidth)") == [1100]
    assert (tab.title(), tab.locator("script").count()) == ("regrad: Benchmark report", 1)
    shown = hostile.replace("\x1b", r"\x1b").replace("\u202e", r"\u202e").replace("\r", " ")
    assert column(tab, "model") == [shown]
    assert tab.locator("#failures td").last.text_content() == shown
    assert tab.locator("code").first.text_content() == shown


def test_the_policy_would_stop_a_script_that_got_in(page):
    page.evaluate("""() => {
        const script = document.createElement("script");
        script.textContent = "document.title = 'run'";
        document.body.append(script);
    }""")
    assert page.title() != "run"
