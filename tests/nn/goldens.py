"""Cases recorded from MindSpore 2.7.0rc1, as pytest parameters."""

import builtins
import gzip
import json
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

GOLDENS = json.loads(
    gzip.decompress((Path(__file__).parents[1] / "data/mindspore_goldens.json.gz").read_bytes())
)


def cases(*prefixes):
    chosen = [case for case in GOLDENS["cases"] if case["name"].startswith(prefixes)]
    assert chosen, prefixes
    return pytest.mark.parametrize("case", chosen, ids=[case["name"] for case in chosen])


def assert_close(actual, expected):
    expected = np.array(expected, np.float64)
    assert np.shape(actual) == expected.shape
    np.testing.assert_allclose(actual, expected, **GOLDENS["meta"]["tolerance"])


def assert_same_outcome(case, **names):
    """Make the case's call with these names, and expect MindSpore's exception or none."""
    error = case["expected"]["raises"]
    with pytest.raises(getattr(builtins, error)) if error else nullcontext():
        eval(case["inputs"]["call"], names)
