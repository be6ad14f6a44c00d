"""The report of 16 ranks × 512 micro-batches × 5 chunks: its time, and its page's size and speed.

    python benchmarks/report.py [--repeats N]

Each command runs in a new process, and the best run counts. The baseline is the same run
without a report. The page is timed in Chromium, if Playwright finds one.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HUGE = """
model: llama3-70b
cluster: {accelerator: h100, devices: 128}
parallel: {pp: 16, tp: 8}
training: {seq_len: 8192, global_batch: 512}
schedules: [{name: interleaved, chunks: 5}]
"""
# Each click redraws both canvases; reading a pixel makes the browser finish painting.
REDRAWS_MS = """async () => {
  const times = [];
  for (const id of [...Array(8).fill("zoom-in"), ...Array(8).fill("zoom-out")]) {
    const start = performance.now();
    document.getElementById(id).click();
    await new Promise(requestAnimationFrame);
    document.getElementById("timeline").getContext("2d").getImageData(0, 0, 1, 1);
    times.push(performance.now() - start);
  }
  return times.sort((a, b) => a - b);
}"""


def measure(arguments):
    """Wall seconds, CPU seconds and peak megabytes."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {arguments}")
    megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, megabytes


def time_page(file):
    try:
        from playwright.sync_api import Error, sync_playwright
    except ImportError:
        return "not timed, without Playwright"
    with sync_playwright() as driver:
        try:
            page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        except Error:
            return "not timed, without Chromium"
        page.goto(file.as_uri())
        page.locator("#window", has_text="Showing").wait_for()
        opened_s = page.evaluate("performance.now()") / 1000
        tools = page.context.new_cdp_session(page)
        tools.send("Performance.enable", {"timeDomain": "threadTicks"})
        times = page.evaluate(REDRAWS_MS)
        metrics = {m["name"]: m["value"] for m in tools.send("Performance.getMetrics")["metrics"]}
    zoom = f"{times[len(times) // 2]:.0f} ms, at most {times[-1]:.0f} ms"
    cpu = f"{1000 * metrics['TaskDuration'] / len(times):.0f} ms of CPU on average"
    return f"drawn after {opened_s:.1f} s; a zoom takes {zoom}, and {cpu}"


def main(folder, repeats):
    (folder / "huge.yaml").write_text(HUGE)
    huge = ["-m", "pipesim", "run", folder / "huge.yaml", "--out", folder / "huge"]
    cases = {
        "run": huge,
        "run --no-verify": [*huge, "--no-verify"],
        "baseline: run --no-verify --no-report": [*huge, "--no-verify", "--no-report"],
    }
    print(f"{'':38}{'wall s':>8}{'CPU s':>8}{'peak MB':>9}")
    for name, arguments in cases.items():
        wall_s, cpu_s, megabytes = min(measure(arguments) for _ in range(repeats))
        print(f"{name:38}{wall_s:8.1f}{cpu_s:8.1f}{megabytes:9.0f}")
    page = folder / "huge" / "report.html"
    print(f"\nPage: {page.stat().st_size / 1e6:.2f} MB; {time_page(page)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=3)
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), parser.parse_args().repeats)
