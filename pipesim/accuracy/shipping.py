"""Writes a study into the package's data files."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from pipesim.accuracy.constants import rounded
from pipesim.accuracy.ranges import errors_by_source, factor_range
from pipesim.accuracy.scores import overall, scores_by_source
from pipesim.accuracy.study import Study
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


def _evidence(study: Study) -> dict[str, Any]:
    runs = [prediction.run for prediction in study.left_out]
    ranges = {
        "time_range": errors_by_source(study.left_out, lambda p: p.time_error),
        "memory_range": errors_by_source(study.left_out, lambda p: p.memory_error),
        "calibrated_time_range": study.calibrated,
    }
    left_out = overall(scores_by_source(study.left_out).values())
    return {
        "accelerators": sorted({run.work.accelerator.name for run in runs}),
        "frameworks": sorted({run.job.framework.name for run in runs}),
        "left_out_time_error": round(left_out.time_error or 0, 4),
        **{name: [round(f, 3) for f in factor_range(errors)] for name, errors in ranges.items()},
    }
