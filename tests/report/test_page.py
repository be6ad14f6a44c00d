"""The page, driven in headless Chromium."""

import re

import pytest

from pipesim.report.pictures.tradeoff import Point, tradeoff_plot
from pipesim.report.run.files import run_page

expect = pytest.importorskip("playwright.sync_api").expect
MARKUP = "</script><img src=x> $a_b$"
GUTTER = 50  # left of the timeline's time axis


@pytest.fixture(scope="module")
def picture():
    return tradeoff_plot([Point("", 1, 1, None)], None)


@pytest.fixture
def show(browser, picture, tmp_path):
    """Open the page of some findings. Afterwards, it must have fetched nothing and not failed."""
    page, file, problems = browser.new_page(), tmp_path / "report.html", []
    page.on("pageerror", problems.append)
    page.on("console", problems.append)
    page.on("request", lambda request: request.url == file.as_uri() or problems.append(request))

    def open_page(findings, width=1100):
        vars(findings)["advice"] = ()  # its trials would take most of the time
        file.write_text(run_page(findings, picture), encoding="utf-8")
        page.set_viewport_size({"width": width, "height": 900})
        page.goto(file.as_uri())
        expect(page.locator("#window")).to_contain_text("Showing 0 s")
        page.locator("#timeline").evaluate("canvas => canvas.scrollIntoView({block: 'center'})")
        page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
        return page

    yield open_page
    page.close()
    assert problems == []


def point_at(page, share_across, rank, ranks=4):
    box = page.locator("#timeline").bounding_box()
    x = box["x"] + GUTTER + share_across * (box["width"] - GUTTER)
    y = box["y"] + (rank + 0.4) * (box["height"] - 22) / ranks
    page.mouse.move(x, y)
    return x, y


def test_hover_zoom_drag_and_switch(findings_of, show):
    page = show(findings_of(["gpipe", {"name": "1f1b", "label": MARKUP}]))
    tooltip, window = page.locator("#tooltip"), page.locator("#window")
    expect(page.locator("#verdict")).to_contain_text(MARKUP)
    assert page.locator("img[src=x]").count() == 0

    point_at(page, 5 / 33, rank=3)  # under 1F1B, the last rank's first backward is from 4 s to 6 s
    expect(tooltip).to_contain_text("backward, micro-batch 0 rank 3, stage 3 2 s, from 4 s")
    expect(tooltip).to_contain_text("on the critical path")
    point_at(page, 6 / 33, rank=0)
    expect(tooltip).to_have_text("rank 0 at 6 s holds 4 micro-batches")

    page.click("#zoom-in")
    expect(window).to_have_text("Showing 8.25 s to 24.75 s.")
    point_at(page, 0.2, rank=1)
    page.mouse.down()
    point_at(page, 0.9, rank=1)
    page.mouse.up()
    expect(window).to_have_text("Showing 0 s to 16.5 s.")

    page.get_by_role("button", name="gpipe").click()
    expect(page.get_by_role("button", name="gpipe")).to_have_attribute("aria-pressed", "true")
    point_at(page, 5.5 / 16.5, rank=3)
    expect(tooltip).to_contain_text("forward, micro-batch 2")
    expect(tooltip).to_contain_text("rank holds 3 micro-batches")

    page.keyboard.down("Control")
    page.mouse.wheel(0, -200)
    page.keyboard.up("Control")
    expect(window).not_to_contain_text("Showing 0 s")
    zoomed, top = window.inner_text(), page.evaluate("scrollY")
    page.mouse.wheel(0, -200)
    page.wait_for_function("top => scrollY < top", arg=top)
    expect(window).to_have_text(zoomed)


def test_keys_a_shaky_tap_the_dark_theme_and_back(findings_of, show):
    page = show(findings_of(["1f1b"]))
    tooltip, timeline = page.locator("#tooltip"), page.locator("#timeline")
    for key in ["ArrowRight", *["ArrowDown"] * 3, "ArrowRight"]:
        timeline.press(key)
    for place in (tooltip, page.locator("#spoken")):
        expect(place).to_contain_text("backward, micro-batch 0 rank 3, stage 3 2 s, from 4 s")
    timeline.press("Escape")
    expect(tooltip).to_be_hidden()

    x, y = point_at(page, 0.5 / 33, rank=0)
    page.mouse.down()
    page.mouse.move(x + 1, y)
    page.mouse.up()
    expect(tooltip).to_be_visible()

    light = timeline.evaluate("canvas => canvas.toDataURL()")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(20, 24, 31)")
    page.wait_for_function("light => timeline.toDataURL() !== light", arg=light)

    page.reload()
    expect(page.locator("#window")).to_contain_text("Showing")
    drawn = timeline.evaluate("canvas => canvas.toDataURL()")
    page.uncheck("#critical")
    page.goto("about:blank")
    page.go_back()
    expect(page.locator("#window")).to_contain_text("Showing")
    has_path = timeline.evaluate("canvas => canvas.toDataURL()") == drawn
    assert page.is_checked("#critical") == has_path


def test_rows_grow_until_micro_batch_numbers_show_on_64_ranks(findings_of, show):
    page = show(findings_of(["1f1b"], {"parallel.pp": 64, "training.microbatches": 64}))
    page.evaluate(
        """() => {
          window.numbers = [];
          CanvasRenderingContext2D.prototype.fillText = (text) => text >= 0 && numbers.push(text);
        }"""
    )
    for _ in range(4):
        page.locator("#timeline").press("+")
    page.wait_for_function("() => numbers.filter(n => typeof n === 'number').length > 64")


def test_a_warning_stands_above_the_comparison(findings_of, picture):
    findings = findings_of(["dualpipe-v"], {"training.microbatches": 2})
    vars(findings)["advice"] = ()
    page = run_page(findings, picture)
    assert page.index("needs at least 8 micro-batches") < page.index('id="comparison"')


def test_a_models_page_fits_a_phone_and_shows_its_peak(findings_of, show):
    findings = findings_of(["gpipe", {"name": "1f1b", "label": "x" * 200}], source="llama8")
    page = show(findings, width=360)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.locator("#comparison td:visible").count() >= 2 * 5
    point_at(page, 0.5, rank=0, ranks=8)
    held_gib = float(page.locator("#tooltip").inner_text().split("holds ")[1].split()[0])
    rank = findings.best.memory[0]
    one_microbatch = rank.peak_parts["activations"] / 8
    assert -0.1 < rank.device_bytes / 2**30 - held_gib < 1.5 * one_microbatch / 2**30


@pytest.mark.parametrize(
    "command",
    [
        ["plan", "llama8", "--set=schedules=[1f1b, gpipe]", "--set=parallel.pp=[4, 8]"],
        ["sweep", "llama8", "--set=schedules=1f1b", "--vary=training.global_batch=64,256"],
    ],
)
def test_a_phone_shows_time_memory_and_verdict_without_scrolling_sideways(
    browser, cli, tmp_path, command
):
    cli(*command, "--out", tmp_path / "page")
    with browser.new_page(viewport={"width": 360, "height": 900}) as page:
        page.goto((tmp_path / "page" / "report.html").as_uri())
        for title in ("Step", "Memory", "Fits"):
            box = page.locator(f"td[data-title={title}]").first.bounding_box()
            assert 0 <= box["x"] < box["x"] + box["width"] <= 360


def test_a_laptop_shows_the_cost_of_every_cluster(browser, cli, tmp_path):
    changes = (
        "model=mixtral-8x7b",
        "cluster={accelerator: [h100, b200], devices: [32, 64], price_per_hour: 250}",
        "parallel={pp: [2, 4, 8], tp: [1, 2], cp: 1, zero: 1}",
        "schedules=[1f1b, interleaved]",
    )
    cli(
        "plan",
        "llama8",
        *(f"--set={c}" for c in changes),
        "--tokens=9000T",
        "--out",
        tmp_path / "page",
    )
    with browser.new_page(viewport={"width": 1200, "height": 900}) as page:
        page.goto((tmp_path / "page" / "report.html").as_uri())
        assert page.locator("#clusters td[data-title=Cost]").count() == 4
        for table in page.locator(".scrolls:has(td[data-title=Cost])").all():
            assert table.evaluate("box => box.scrollWidth <= box.clientWidth")


def test_a_huge_step_is_small_and_zooms_to_single_passes(findings_of, show, tmp_path):
    changes = {"parallel.pp": 16, "training.microbatches": 512, "costs.transfer": 0.01}
    findings = findings_of([{"name": "interleaved", "chunks": 5}], changes)
    page = show(findings)
    assert (tmp_path / "report.html").stat().st_size < 5e6
    expect(page.locator("#window")).to_contain_text("too thin to see")
    for _ in range(6):
        page.locator("#timeline").press("+")
    expect(page.locator("#window")).not_to_contain_text("too thin to see")
    point_at(page, 0.5, rank=8, ranks=16)
    expect(page.locator("#tooltip")).to_contain_text(re.compile(r"micro-batch 2[4-6]\d"))  # of 512
