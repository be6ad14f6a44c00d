"""CPU time of verifying a scenario, beside that of simulating it.

python benchmarks/verification.py
"""

import time

import pipesim
from pipesim.verification.verify import verify_results

UNIT_COSTS = {"forward": 1, "backward_input": 1, "backward_weight": 1}
SCENARIOS = {
    "llama8, four schedules": "llama8",
    "Llama-3-405B, pp 16 × 8 chunks, tp 8": {
        "model": "llama3-405b",
        "cluster": {"accelerator": "h100", "devices": 2048},
        "parallel": {"pp": 16, "tp": 8},
        "training": {"seq_len": 8192, "global_batch": 2048},
        "schedules": {"name": "interleaved", "chunks": 8},
    },
    "pp 1,024, 256 micro-batches": {
        "parallel": {"pp": 1024},
        "training": {"microbatches": 256},
        "costs": UNIT_COSTS,
        "schedules": "1f1b",
    },
}


def timed(function, *arguments):
    started = time.process_time()
    return function(*arguments), time.process_time() - started


def main():
    print(f"{'scenario':<38}{'simulate':>9}{'verify':>9}{'error':>9}  ran")
    for name, scenario in SCENARIOS.items():
        comparison, simulate_s = timed(pipesim.simulate, scenario)
        verification, verify_s = timed(verify_results, comparison.results)
        figures = f"{simulate_s:7.1f} s{verify_s:7.1f} s{verification.max_relative_error:9.0e}"
        print(f"{name:<38}{figures}  {verification[0].cut or 'all'}", flush=True)
        if not verification.passed:
            raise SystemExit(verification.description)


if __name__ == "__main__":
    main()
