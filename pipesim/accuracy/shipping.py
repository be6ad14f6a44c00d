"""Writes a study into the package's data files."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from pipesim.accuracy.constants import rounded
from pipesim.accuracy.prediction import Prediction
from pipesim.accuracy.ranges import errors_by_source, factor_range, time_errors_by_kind, time_range
from pipesim.accuracy.runs import Run
from pipesim.accuracy.scores import grouped, overall, scores_by_source
from pipesim.accuracy.study import Study
from pipesim.cost.evidence import features, job_kind
from pipesim.cost.setup import Setup
from pipesim.files import read_text, write_text


def write_study(study: Study, data_folder: Path) -> None:
    texts: dict[Path, str] = {}
    for constant, value in study.values.items():
        file = data_folder / constant.folder / f"{constant.profile}.toml"
        entry = re.compile(rf"^({constant.name} = {{ value = )[^,]+", re.MULTILINE)
        texts[file] = entry.sub(rf"\g<1>{rounded(value):g}", texts.get(file) or read_text(file))
    lines = [f"{key} = {json.dumps(value)}" for key, value in _evidence(study).items()]
    heading = (
        "# Written by `python benchmarks/accuracy.py --write`; docs/accuracy.md has the method."
    )
    texts[data_folder / "evidence.toml"] = "\n".join([heading, *lines, ""])
    for file, text in texts.items():
        write_text(file, text)


def _setup(run: Run) -> Setup:
    return Setup(run.work, run.job.framework, run.job.shape.ranks)


def _memory_error(prediction: Prediction) -> float | None:
    """As if the prediction filled the device, whose limit is what the range is held against."""
    measured, device = prediction.run.measured.peak_memory_gib, prediction.run.work.accelerator
    return (
        measured and device.memory_gib / (device.memory_gib + measured - prediction.memory_gib) - 1
    )


def _evidence(study: Study) -> dict[str, Any]:
    runs = [prediction.run for prediction in study.left_out]
    times = time_errors_by_kind(study.left_out) | {"calibrated": study.calibrated}
    ranges = {
        f"time_range.{kind}": time_range({source: own for source, own in errors.items() if own})
        for kind, errors in times.items()
    }
    ranges["memory_range"] = factor_range(errors_by_source(study.left_out, _memory_error))
    pairs = grouped(runs, lambda run: (job_kind(run.work), run.work.accelerator.name))
    known = sorted(pair for pair, own in pairs.items() if len({run.source for run in own}) > 1)
    left_out = overall(scores_by_source(study.left_out).values())
    return {
        "accelerators": sorted({run.work.accelerator.name for run in runs}),
        "frameworks": sorted({run.job.framework.name for run in runs}),
        "features": sorted({name for run in runs for name in features(_setup(run))}),
        **{f"well_measured.{k}": [chip for kind, chip in known if kind == k] for k, _ in pairs},
        "left_out_time_error": round(left_out.time_error or 0, 4),
        **{name: [round(factor, 3) for factor in ends] for name, ends in ranges.items()},
    }
