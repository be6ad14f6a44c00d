"""pipesim's rules against Megatron's own validators, as benchmarks/conformance recorded them."""

import gzip
import json
import shlex
from pathlib import Path

import pipesim
from pipesim.formats.exports import export
from pipesim.frameworks import obstacles

FILE = Path(__file__).parents[1] / "data" / "megatron-verdicts.json.gz"
CASES = json.loads(gzip.decompress(FILE.read_bytes()))


def test_what_megatron_refuses_is_refused_and_what_was_exported_still_is():
    for case in CASES:
        is_refused = bool(obstacles(pipesim.load(case["scenario"]).jobs[0]))
        assert is_refused == (case["verdict"] != "ok" or bool(case["obstacle"])), case["scenario"]


def test_the_flags_are_those_that_megatron_accepted():
    for case in [case for case in CASES if not case["obstacle"]][::4]:
        text = export(pipesim.load(case["scenario"]), "megatron", None, "").text
        assert [word for word in shlex.split(text, comments=True) if word.strip()] == case["flags"]
