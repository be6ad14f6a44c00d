"""The interactive page, driven in headless Chromium."""

import json
import shlex
from pathlib import Path

import pytest

from pipesim.units import format_bytes, format_seconds

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=60_000)
MARKUP = "</script><img src=x onerror=alert(1)>"
SCRIPT = """
PP=2
torchrun --nproc_per_node 8 pretrain_gpt.py --num-layers 12 --hidden-size 1024 --bf16 \\
  --num-attention-heads 16 --vocab-size 32000 --seq-length 1024 --max-position-embeddings 1024 \\
  --micro-batch-size 1 --global-batch-size 32 --pipeline-model-parallel-size $PP
"""


@pytest.fixture
def open_page(browser, address):
    """Afterwards, the page must have asked no other server and not failed."""
    page, problems = browser.new_page(), []
    page.on("pageerror", problems.append)
    page.on("dialog", problems.append)
    page.on("request", lambda asked: asked.url.startswith(address) or problems.append(asked))

    def opened(width=1280, theme="light", advice=False):
        if not advice:  # each would start a process
            page.route("**/advice", lambda route: route.fulfill(body='{"html": ""}\n'))
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme=theme)
        page.goto(address)
        return settled(page)

    yield opened
    page.close()
    assert problems == []


def settled(page):
    expect(page.locator("#result")).to_have_attribute("aria-busy", "false")
    return page


def field(page, key):
    return page.locator(f'[id="set-{key}"]')


def enter(page, key, text):
    field(page, key).fill(text)
    field(page, key).press("Enter")


def assert_equals_its_command_and_scenario(page, cli):
    settled(page)
    Path("copied.yaml").write_text(page.text_content("#scenario"), encoding="utf-8")
    _, *words = shlex.split(page.text_content("#command"))
    for command in (words, ["run", "copied.yaml"]):
        results = cli(*command, "--json", "--no-verify", "--no-report").json["results"]
        rows = page.locator("#comparison tbody tr").all_text_contents()
        for row, result in zip(rows, results, strict=True):
            fullest = max(rank["device_memory_bytes"] for rank in result["ranks"])
            seconds = format_seconds(result["step_time_s"]).split()[0]  # a column pads with zeros
            figures = seconds, f"{result['bubble_fraction']:.1%}"
            assert all(text in row for text in (result["label"], *figures, format_bytes(fullest)))


@pytest.mark.parametrize(("width", "theme"), [(1280, "light"), (360, "dark")])
def test_a_dialogue_by_keyboard(open_page, cli, width, theme):
    page = open_page(width, theme)
    first = page.text_content("#verdict")
    while page.evaluate("document.activeElement.id") != "set-parallel.pp":
        page.keyboard.press("Tab")
    page.keyboard.type("4\n")
    expect(page.locator("#verdict")).not_to_have_text(first)
    assert_equals_its_command_and_scenario(page, cli)
    second = page.text_content("#verdict")
    assert page.evaluate("document.documentElement.scrollWidth") == width
    red = page.evaluate("parseInt(getComputedStyle(document.body).backgroundColor.slice(4))")
    assert (red < 128) == (theme == "dark")

    page.locator("#timeline").press("ArrowRight")
    expect(page.locator("#tooltip")).to_contain_text("forward, micro-batch 0")

    enter(page, "parallel.pp", "5")
    expect(page.locator("#settings #problem")).to_contain_text("64")
    expect(page.locator("#verdict")).to_have_text(second)
    page.reload()
    expect(field(page, "parallel.pp")).to_have_value("5")
    expect(page.locator("#verdict")).to_have_text(second)
    page.go_back()
    expect(page.locator("#problem")).to_have_count(0)
    page.go_back()
    expect(page.locator("#verdict")).to_have_text(first)
    expect(field(page, "parallel.pp")).to_have_value("8")


def test_pin_move_layers_take_advice_verify_and_export(open_page, cli):
    page = open_page(advice=True)
    page.click("#pin")
    expect(page.locator("#pinned")).to_contain_text("No setting differs")
    page.get_by_label("Move a layer from stage 7 to stage 6").locator("visible=true").press("Enter")
    expect(page.locator("#scenario")).to_contain_text("[4, 4, 4, 4, 4, 4, 5, 3]")
    expect(page.locator("#pinned tbody tr")).to_have_count(3)
    assert_equals_its_command_and_scenario(page, cli)

    advice = page.locator("#advised li", has_text="To speed up").first
    promised = advice.inner_text().split("(")[-1].split()[0]
    advice.get_by_role("button").click()
    expect(page.locator("#comparison")).to_contain_text(promised)

    page.click("#launch")
    expect(page.locator("#launch-text")).to_contain_text("--pipeline-model-parallel-size")
    page.click("#verify")
    expect(page.locator("#verified .verdict")).to_contain_text("gradients of the unsplit batch")


def test_paste_a_script_then_cancel_a_plan_and_use_one(open_page, cli):
    page = open_page()
    page.click("#paste summary")
    page.fill("#pasted", SCRIPT)
    page.click("#import")
    expect(field(page, "parallel.pp")).to_have_value("2")
    expect(page.locator("#notes")).to_contain_text("cluster.accelerator")
    assert_equals_its_command_and_scenario(page, cli)

    page.click("#plan")
    expect(page.locator("#progress")).to_be_visible()
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#plan-status")).to_have_text("Cancelled.")
    before = page.text_content("#scenario")
    page.click("#plan")
    page.click("#use-1")
    expect(page.locator("#scenario")).not_to_have_text(before)
    step = page.locator("#comparison tbody td").nth(1).inner_text()
    expect(page.locator("#plans tbody tr").first).to_contain_text(step)


def test_a_late_answer_never_replaces_a_newer_one(open_page):
    page, held = open_page(), []
    page.route("**/step", lambda route: held.append((route, route.fetch())), times=1)
    enter(page, "parallel.pp", "4")
    while not held:
        page.wait_for_timeout(10)
    enter(page, "parallel.pp", "2")
    expect(page.locator("#command")).to_contain_text("parallel.pp=2")
    route, late = held[0]
    assert "parallel.pp=4" in late.text()
    route.fulfill(response=late)
    page.click("#pin")  # a whole further round, after which the late answer would have shown
    expect(page.locator("#unpin")).to_be_visible()
    expect(page.locator("#command")).to_contain_text("parallel.pp=2")


def test_hostile_names_stay_text(open_page):
    page = open_page()
    model = {"name": MARKUP, "layers": 4, "hidden": 256, "heads": 4, "vocab": 1024}
    scenario = {
        "name": MARKUP,
        "model": model,
        "cluster": {"accelerator": "h100", "devices": 2},
        "parallel": {"pp": 2},
        "training": {"seq_len": 128, "global_batch": 4},
        "schedules": [{"name": "1f1b", "label": MARKUP}],
        "not_modelled": [MARKUP],
    }
    page.click("#paste summary")
    page.fill("#pasted", json.dumps(scenario))
    page.click("#import")
    for place in ("h1", "#verdict", "#not-modelled", "#headline"):
        expect(page.locator(place)).to_contain_text(MARKUP)
    page.click("#paste summary")
    page.fill("#pasted", json.dumps(scenario | {"model": MARKUP}))
    page.click("#import")
    expect(page.locator("#problem")).to_be_visible()
    assert page.locator("img").count() == 0
