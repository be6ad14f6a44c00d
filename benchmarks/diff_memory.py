"""Memory and time of `pipesim diff` on two large dumps, beside loading them whole.

python benchmarks/diff_memory.py [--gigabytes 2]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

# Half of each dump is one tensor, so reading a tensor at a time would not be enough.
WRITE = """
import sys, numpy as np
from safetensors.numpy import save_file
path, size, factor = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])
block = factor * np.random.default_rng(0).standard_normal(size // 64, np.float32)
tensors = {f"layers.{n}.weight": block for n in range(32)} | {"embed.weight": np.tile(block, 32)}
np.savez(path, **tensors) if path.endswith(".npz") else save_file(tensors, path)
"""
LOAD_WHOLE = """
import sys, numpy as np
from safetensors.numpy import load_file
first, second = (dict(np.load(p)) if p.endswith(".npz") else load_file(p) for p in sys.argv[1:])
sys.exit(not all(np.allclose(first[name], second[name]) for name in first))
"""


def run(*arguments):
    """The exit status, peak megabytes and CPU seconds of a Python process."""
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return os.waitstatus_to_exitcode(status), peak_bytes / 1e6, usage.ru_utime + usage.ru_stime


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=2.0, help="of each dump")
    size = int(parser.parse_args().gigabytes * 2**30 / 4)
    print(f"{'format':13}{'method':27}{'peak MB':>8}{'CPU s':>9}")
    for suffix in (".safetensors", ".npz"):
        with tempfile.TemporaryDirectory() as folder:
            dumps = [Path(folder, name + suffix) for name in ("reference", "candidate")]
            for dump, factor in zip(dumps, (1, 8), strict=True):
                assert run("-c", WRITE, dump, size, factor)[0] == 0
            for method, command in (
                ("pipesim diff", ("-m", "pipesim", "diff")),
                ("load whole, np.allclose", ("-c", LOAD_WHOLE)),
            ):
                status, megabytes, seconds = run(*command, *dumps)
                assert status == 1, f"{method} did not find the difference"
                print(f"{suffix:13}{method:27}{megabytes:8,.0f}{seconds:9.1f}", flush=True)


if __name__ == "__main__":
    main()
