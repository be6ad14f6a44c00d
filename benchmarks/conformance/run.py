"""Checks pipesim's exports against the real frameworks, on CPU.

    python benchmarks/conformance/run.py FOLDER [validate] [megatron] [torchtitan] [recipes]

FOLDER gets an environment with the frameworks, which takes PyTorch from the running one.
`validate` also rewrites the verdicts that the test suite holds pipesim's rules to.
"""

import gzip
import json
import re
import shlex
import subprocess
import sys
import sysconfig
from itertools import islice
from pathlib import Path

import jobs

import pipesim
from pipesim.errors import InputError
from pipesim.formats.exports import export
from pipesim.formats.megatron.export import flag_line, flags_of
from pipesim.formats.megatron.model_flags import blocks_per_layer
from pipesim.frameworks import FRAMEWORKS, obstacles
from pipesim.frameworks.effect import in_effect
from pipesim.schedule.actions import KIND

HERE = Path(__file__).parent
VERDICTS = HERE.parent.parent / "tests" / "data" / "megatron-verdicts.json.gz"
PACKAGES = {
    "older": "megatron-core==0.21.0 torchtitan==0.2.2 tyro docstring-parser typeguard torchdata "
    "einops pyyaml packaging",
    "newer": "torchtitan==0.4.0 spmd_types==0.3.1 torch_remat==0.2.2 einops",
}
NOT_MEGATRONS = "same number of layers|no checked launch"  # no flags say it; our own caution
TINY = {"layers": 8, "hidden": 64, "heads": 4, "kv_heads": 2, "vocab": 256, "gated_mlp": True}


def call(folder: Path, which: str, script: str, *words: object, fed: str = "") -> str:
    if not (target := folder / which).exists():
        pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", target]
        subprocess.run([*pip, "--ignore-requires-python", *PACKAGES[which].split()], check=True)
    environment = {
        "PYTHONPATH": str(target),
        "PATH": sysconfig.get_path("scripts") + ":/usr/bin:/bin",
    }
    command = [sys.executable, HERE / script, *map(str, words)]
    done = subprocess.run(
        command,
        input=fed,
        env=environment,
        capture_output=True,
        text=True,
        cwd=folder,
        timeout=1200,
    )
    (folder / f"{script}.log").write_text(done.stdout + done.stderr)
    return done.stdout


def verdicts_in(output: str) -> list:
    return [json.loads(line) for line in re.findall(r"(?m)^VERDICT (.*)", output)]


def validate(folder: Path) -> None:
    """Flags are written for refused jobs too, so that Megatron can refuse them."""
    cases, wanted = [], {True: 200, False: 50}
    for scenario in (*islice(jobs.planned(1), 60), *islice(jobs.drawn(2), 1500)):
        if not any(wanted.values()):
            break
        result = pipesim.simulate(scenario, "fast")[0]
        job, work, found = result.job, in_effect(result.workload), obstacles(result.job)
        if not wanted[not found] or any(re.search(NOT_MEGATRONS, o.problem) for o in found):
            continue
        wanted[not found] -= 1
        flags = " ".join(flag_line(*flag) for flag in flags_of(job, work).items())
        chosen = {
            "parallel.layers_per_stage": result.layers_per_stage,
            "training.recompute": work.stated_recompute,
            "training.recompute_modules": list(work.recompute_modules),
        }
        cases.append(
            {
                "scenario": scenario.changed(chosen).settings,
                "obstacle": str(found[0]) if found else None,
                "flags": shlex.split(flags),
                "environment": FRAMEWORKS["megatron"].environment(job, work),
                "generation": 9 + work.accelerator.microscaling,
                "devices": job.shape.ranks * work.rank_devices,
                "split": [count // blocks_per_layer(work) for count in work.layers_per_stage],
                "microbatches": job.shape.microbatches,
            }
        )
    verdicts = verdicts_in(call(folder, "older", "megatron_check.py", fed=json.dumps(cases)))
    recorded = [case | {"verdict": v} for case, v in zip(cases, verdicts, strict=True)]
    VERDICTS.write_bytes(gzip.compress(json.dumps(recorded).encode(), mtime=0))
    for case in (c for c in recorded if (c["verdict"] == "ok") == bool(c["obstacle"])):
        print(f"  pipesim: {case['obstacle'] or 'ok'}; Megatron: {case['verdict']}")
    for is_exported, title in ((True, "exports"), (False, "jobs that pipesim refuses")):
        own = [case["verdict"] for case in recorded if (not case["obstacle"]) == is_exported]
        print(f"Megatron accepts {own.count('ok')} of {len(own)} {title}")


def small(model: object, devices: int, framework: str, **changes: object):
    training = {
        "framework": framework,
        "seq_len": 16,
        "global_batch": 8,
        "dtype": "fp32",
        "dropout": False,
        "fused_loss": False,
    }
    parallel = {"pp": 2, "sequence_parallel": False, "tp_overlap": False, "dp_overlap": False}
    job = {"model": model, "cluster": {"accelerator": "h100", "devices": devices}}
    job |= {"parallel": parallel, "training": training, "schedules": "1f1b"}
    return pipesim.load(job, {key.replace("__", "."): value for key, value in changes.items()})


def megatron(folder: Path) -> None:
    experts = TINY | {"experts": 4, "top_k": 2}
    loop = {"training__grouped_gemm": False}
    scenarios = [
        small(TINY, 2, "megatron"),
        small(TINY, 4, "megatron", parallel__pp=4),
        small(TINY, 4, "megatron", parallel__zero=0),
        small(TINY, 4, "megatron", parallel__tp=2),
        small(TINY, 2, "megatron", parallel__layers_per_stage=[5, 3], training__recompute="full"),
        small(TINY, 4, "megatron", parallel__pp=4, parallel__layers_per_stage=[1, 3, 4, 0]),
        small(TINY, 4, "megatron", parallel__pp=4, schedules="interleaved"),
        small(
            TINY,
            3,
            "megatron",
            parallel__pp=3,
            training__global_batch=6,
            schedules="interleaved",
            parallel__layers_per_stage=[1, 2, 1, 2, 1, 1],
        ),
        small(TINY, 2, "megatron", training__recompute=[2, 2], training__micro_batch=2),
        small(TINY | {"tied_embeddings": True, "qk_norm": True}, 2, "megatron"),
        small(experts, 2, "megatron", **loop),
        small(experts | {"shared_experts": 1}, 4, "megatron", parallel__ep=2, **loop),
    ]
    right = 0
    for scenario in scenarios:
        result = pipesim.simulate(scenario)[0]
        (folder / "flags.txt").write_text(export(scenario, "megatron", None, "").text)
        each = result.workload.rank_devices
        output = call(
            folder, "older", "megatron_train.py", each * result.job.shape.ranks, "flags.txt"
        )
        found = {
            int(r) // each: (sum(json.loads(p)), order)
            for r, p, order in re.findall(r"RANK (\d+) parameters (\[.*?\]) order ([FB]*)", output)
        }
        weights = (round(rank.static_bytes["weights"] / 4) for rank in result.costs.ranks)
        orders = ("".join("FB"[kind] for kind in row[:, KIND]) for row in result.schedule.rows)
        is_right = "trained" in output and found == (
            expected := dict(enumerate(zip(weights, orders, strict=True)))
        )
        right += is_right
        if not is_right:
            print(
                "  differs:",
                scenario.settings["parallel"],
                found,
                expected if "trained" in output else "and failed",
            )
    print(f"Megatron trains {right} of {len(scenarios)} with pipesim's order and parameter count")


def torchtitan(folder: Path) -> None:
    names = (
        "1f1b",
        "gpipe",
        "interleaved",
        "looped-bfs",
        "interleaved-zb",
        "zb-v",
        "zb-h1",
        "v-min",
        "v-half",
    )
    options = [{"schedules": name} for name in names]
    options += [
        {"parallel__layers_per_stage": [20, 12], "training__recompute": "full"},
        {"parallel__pp": 4},
    ]
    right = 0
    for changes in options:
        ranks = changes.get("parallel__pp", 2)
        scenario = small("llama3-8b", ranks, "torch", parallel__zero=3, **changes)
        exported, result = (
            export(scenario, "torchtitan", None, "job.csv"),
            pipesim.simulate(scenario)[0],
        )
        (folder / "job.toml").write_text(exported.text)
        (folder / "job.csv").write_text(exported.schedule_csv or "")
        output = call(folder, "older", "torchtitan_train.py", ranks, "job.toml")
        found = sorted(verdicts_in(output))
        tiny = {
            "hidden": 32,
            "heads": 4,
            "kv_heads": 2,
            "head_dim": 8,
            "ffn_hidden": 112,
            "vocab": 64,
        }
        spec = scenario.changed({f"model.{key}": size for key, size in tiny.items()}).model.spec
        expected = []
        for rank, row in enumerate(result.schedule.rows):
            layers = sum(result.layers_per_stage[stage] for stage in result.job.stages_of(rank))
            size = layers * spec.layers[0].parameters + spec.embedding.parameters * (rank == 0)
            size += spec.head.parameters * (rank == result.job.placement[-1])
            expected.append(
                [
                    rank,
                    size,
                    [
                        f"{stage}{'FBBW'[kind]}{batch}"
                        for kind, stage, batch in row[:, :3].tolist()
                        if kind != 3
                    ],
                ]
            )
        right += (is_right := "trained" in output and found == expected)
        if not is_right:
            print("  differs:", changes, found[:1], expected[:1])
    print(f"torchtitan 0.2.2 trains {right} of {len(options)} with pipesim's order and parameters")


def recipes(folder: Path) -> None:
    keys = {
        "parallel.pp": (2, 4),
        "parallel.zero": (3,),
        "parallel.etp": (1,),
        "parallel.cp": (1, 1, 2),
        "parallel.tp_overlap": (False, False, True),
        "parallel.layers_per_stage": ("even", "balanced"),
        "training.recompute": ("none", "selective", "full"),
        "training.fused_loss": (False, True),
        "training.loss_chunks": (1, 4),
        "training.master_dtype": ("fp32", "none"),
        "schedules": ("1f1b", "interleaved", "zb-v", "zb-h1", "dualpipe-v"),
    }
    models = (
        "llama3-8b",
        "llama3-70b",
        "qwen3-32b",
        "qwen3-30b-a3b",
        "deepseek-v2-lite",
        "gpt-oss-20b",
    )
    expected = {}
    for scenario in jobs.drawn(3, keys, models=models, framework="torch"):
        try:
            text = export(scenario, "torchtitan-config", None, "job.csv").text
        except InputError:
            continue
        (folder / f"{(name := f'job_{len(expected)}')}.py").write_text(text)
        result = pipesim.simulate(scenario)[0]
        expected[name] = [result.layers_per_stage, result.job.shape.microbatches, "lm_head"]
        if len(expected) == 30:
            break
    found = verdicts_in(call(folder, "newer", "torchtitan_load.py", folder, *expected))
    wrong = [f"  {n}: {v}" for (n, e), v in zip(expected.items(), found, strict=True) if e != v]
    print(
        *wrong, f"torchtitan 0.4.0 loads and splits {30 - len(wrong)} of 30 as simulated", sep="\n"
    )


if __name__ == "__main__":
    (work_folder := Path(sys.argv[1]).absolute()).mkdir(parents=True, exist_ok=True)
    for check in (validate, megatron, torchtitan, recipes):
        if check.__name__ in sys.argv[2:] or not sys.argv[2:]:
            check(work_folder)
