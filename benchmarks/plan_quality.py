"""What `plan` loses against simulating every candidate, its bound's gap, and the larger questions.

python benchmarks/plan_quality.py [exhaustive] [clusters] [published] [smallest]
"""

import random
import statistics
import sys
import time
from itertools import product

import pipesim
from pipesim.accuracy.published import published_runs
from pipesim.resolve import simulate_job
from pipesim.search.plans import Plan

JOBS = 20
MODELS = {
    "llama3-8b": (8, 16, 32),
    "qwen3-14b": (16, 32),
    "qwen3-32b": (32, 64),
    "llama3-70b": (64, 128),
    "mixtral-8x7b": (32, 64),
    "qwen3-30b-a3b": (16, 32),
}
PRICES = {"h100": 2.5, "h200": 3.2, "b200": 5.0}  # made up for this benchmark
PUBLISHED = {"deepseek-v3": "gb200", "qwen3-235b-a22b": "h100"}


def timed(function, *arguments, **options):
    started = time.process_time()
    return function(*arguments, **options), time.process_time() - started


def varied_jobs():
    draw = random.Random(0)
    for _ in range(JOBS):
        model = draw.choice(list(MODELS))
        devices = draw.choice(MODELS[model])
        yield {
            "model": model,
            "cluster": {
                "accelerator": draw.choice(["h100", "a100-80g", "h200"]),
                "devices": devices,
            },
            "training": {
                "framework": draw.choice(["megatron", "megatron", "torch"]),
                "seq_len": draw.choice([2048, 4096, 8192]),
                "global_batch": devices * draw.choice([1, 2, 4]),
            },
        }


def candidates_of(job):
    has_experts = pipesim.load(job, {"parallel.pp": 1, "schedules": "1f1b"}).model.experts
    return {
        "parallel.pp": [1, 2, 4, 8],
        "parallel.tp": [1, 2, 4],
        "parallel.cp": [1, 2],
        "parallel.ep": [4, 8] if has_experts else [1],
        "parallel.zero": [1] if job["training"]["framework"] == "megatron" else [3],
        "training.micro_batch": [1, 2],
        "training.recompute": ["none", "full"],
        "schedules": ["1f1b", {"name": "interleaved", "chunks": 2}],
    }


def exhaustive() -> None:
    """Over listed candidates with even splits, so that every one can be simulated."""
    fixed = {"parallel.layers_per_stage": "even", "training.recompute_modules": []}
    losses, gaps, marginal = [], [], 0
    for job in varied_jobs():
        candidates, times = candidates_of(job), []
        own = fixed.copy()
        if len(candidates["parallel.ep"]) > 1:
            own |= {
                "parallel.etp": 1,
                "parallel.ep_overlap": False,
                "parallel.dispatcher": "alltoall",
            }
        for values in product(*candidates.values()):
            try:
                scenario = pipesim.load(job, own | dict(zip(candidates, values, strict=True)))
            except pipesim.ScenarioError:
                continue
            result = pipesim.simulate(scenario)[0]
            if result.fits and not result.marginal:
                times.append(result.step_time_s)
        whole = pipesim.plan(job)
        marginal += any(plan.result.marginal for plan in whole.plans)
        gaps.append(1 - whole.lower_bound_s / whole[0].result.step_time_s)
        line = f"{job['model']:14} {job['cluster']} gap of the open search {gaps[-1]:.1%}"
        if times:
            plans = pipesim.plan(job, own | candidates, any_framework=True)
            losses.append(plans[0].result.step_time_s / min(times) - 1)
            line += f"; loss {losses[-1]:.2%}; bound holds: {plans.lower_bound_s <= min(times)}"
        print(line, flush=True)
    print(f"{len(losses)} jobs: largest loss {max(losses):.2%}; {marginal} list a marginal plan")
    print(f"Median gap between the best plan and the bound: {statistics.median(gaps):.1%}")


def clusters() -> None:
    sizes = [256, 512, 1024, 2048, 4096]
    job = {"model": "llama3-70b", "training": {"seq_len": 8192, "global_batch": 2048}}
    goal = {"tokens": 15e12, "minimize": "cost", "deadline_days": 60}

    def plan(accelerator, devices):
        cluster = {"accelerator": accelerator, "devices": devices, "price_per_hour": PRICES}
        return pipesim.plan(job | {"cluster": cluster}, **goal).to_dict()["plans"]

    together, seconds = timed(plan, list(PRICES), sizes)
    alone = [plans[0]["cost"] for each in product(PRICES, sizes) if (plans := plan(*each))]
    best = together[0]
    print(f"{best['scenario']['cluster']}: {best['days']:.1f} days, in {seconds:.1f} s of CPU")
    print(f"Cost {best['cost']:,.0f}; the best of each cluster alone {min(alone):,.0f}")


def published() -> None:
    """The job keeps its published precision and techniques, and leaves its layout open."""
    for name, chip in PUBLISHED.items():
        experts = pipesim.load("llama8", {"model": name}).model.experts
        runs = [
            run
            for run in published_runs()
            if (run.work.model.experts, run.work.accelerator.name) == (experts, chip)
            and run.job.shape.ranks * run.work.rank_devices == 256
            and run.work.seq_len == 4096
        ]
        run = min(
            runs,
            key=lambda run: run.measured.step_time_s / simulate_job(run.job, "fast").costs.tokens,
        )
        work, result = run.work, simulate_job(run.job)
        kept = ("seq_len", "dtype", "fp8_recipe", "gradient_dtype", "moment_dtype", "release")
        training = {key: getattr(work, key) for key in (*kept, "cuda_graphs", "expert_imbalance")}
        training["global_batch"] = result.costs.tokens // work.seq_len
        cluster = {"accelerator": chip, "devices": 256, "devices_per_node": work.devices_per_node}
        model = {"preset": name, "mtp_layers": work.model.mtp_layers}
        job = {"model": model, "cluster": cluster, "training": training}
        plans, seconds = timed(pipesim.plan, job, fill_memory=True)
        print(f"{name} on 256 {chip}, planned in {seconds:.1f} s of CPU")
        print(f"  {run.id}: measured {run.measured.step_time_s:.2f} s")
        for title, plan in (("published", Plan({}, result)), ("planned", plans[0])):
            print(f"  {title:10} {plan.result.step_time_s:.2f} s, {plan.summary}")


def smallest() -> None:
    for model in ("llama3-405b", "deepseek-v3"):
        job = {"model": model, "cluster": {"accelerator": "h100", "devices": 16}}
        job["training"] = {"seq_len": 8192, "global_batch": 1024}
        plans, seconds = timed(pipesim.plan, job)
        print(f"{model} needs {plans.smallest_devices} H100; found in {seconds:.1f} s of CPU")


if __name__ == "__main__":
    for part in (exhaustive, clusters, published, smallest):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()
