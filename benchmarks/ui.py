"""Seconds from a change on the page until its result is drawn, beside `pipesim run` of the same.

python benchmarks/ui.py    (needs the dev extra and Chromium)
"""

import shutil
import statistics
import subprocess
import sys
import threading
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from pipesim.ui.server import listen
from pipesim.ui.start import start_from

COMMON = {"schedules": ["1f1b", "interleaved"], "parallel.pp": 8}
JOBS = {
    "Llama-3-70B on 512": {"model": "llama3-70b", "cluster.devices": 512, "parallel.tp": 4}
    | {"training.global_batch": 1024},
    "DeepSeek-V3 on 2,048": {"model": "deepseek-v3", "cluster.devices": 2048, "parallel.ep": 64}
    | {"training.global_batch": 15360, "parallel.pp": 16},
}
CHANGE = """length => new Promise(done => {
  const field = document.getElementById("set-training.seq_len"), started = performance.now();
  const result = document.getElementById("result");
  const watcher = new MutationObserver(() => {
    if (result.getAttribute("aria-busy") === "true") return;
    watcher.disconnect();
    requestAnimationFrame(() => setTimeout(() => done(performance.now() - started)));
  });
  watcher.observe(result, {attributeFilter: ["aria-busy"]});
  field.value = length;
  field.dispatchEvent(new Event("change", {bubbles: true}));
})"""


def command_s(changes):
    options = [f"--set={key}={value}" for key, value in changes.items()]
    command = [sys.executable, "-m", "pipesim", "run", "llama8", "--no-verify", "--no-report"]
    started = time.perf_counter()
    subprocess.run([*command, *options], check=True, capture_output=True)
    return time.perf_counter() - started


def main(driver):
    browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
    for title, changes in JOBS.items():
        server = listen(start_from(Path("llama8"), COMMON | changes), port=0)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        page = browser.new_page()
        page.goto(f"http://127.0.0.1:{server.port}/")
        page.wait_for_selector('#result[aria-busy="false"]')
        drawn_ms = [page.evaluate(CHANGE, 4096 + 128 * step) for step in range(7)]
        page.close()
        server.shutdown()
        median_s = statistics.median(drawn_ms) / 1000
        print(f"{title:22} page {median_s:.2f} s, command {command_s(COMMON | changes):.2f} s")


if __name__ == "__main__":
    with sync_playwright() as playwright:
        main(playwright)
