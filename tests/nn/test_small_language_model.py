import runpy
from pathlib import Path

import pytest

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "scenarios/train_small_lm.py"))


def test_float16_on_four_devices_survives_an_overflow_and_follows_one_device():
    records, faulty = list(EXAMPLE["train"]()), EXAMPLE["FAULTY_STEP"] - 1
    assert len(records) == 50
    assert [number for number, record in enumerate(records) if record.overflow] == [faulty]
    assert records[faulty].scale == records[faulty - 1].scale / 2 < records[-1].scale
    assert records[-1].loss < records[0].loss / 10
    for record in records:
        assert record.loss == pytest.approx(record.single_device_loss, rel=0.02)
