import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from pipesim.runtime.precision import bfloat16
from pipesim.verification.pretrained.checkpoint import load_pretrained

CONFIG = {"model_type": "gpt2", "n_layer": 2, "n_embd": 8, "n_head": 2, "vocab_size": 30}
CONFIG |= {"n_positions": 16}
SCENARIO = """
parallel: {pp: 2}
training: {microbatches: 3}
costs: {forward: 1, backward_input: 1, backward_weight: 1}
schedules: [interleaved]
"""
WORDS = ["one", "two", "three", "four", "five"]
TOKENIZER = {
    "pre_tokenizer": {"type": "Whitespace"},
    "model": {
        "type": "WordLevel",
        "unk_token": "one",
        "vocab": {w: n for n, w in enumerate(WORDS)},
    },
}


def gpt2_tensors():
    """As the first GPT-2 files have them: no prefix, and a stored attention mask."""
    shapes = {"wte.weight": (30, 8), "wpe.weight": (16, 8), "ln_f.weight": (8,), "ln_f.bias": (8,)}
    cells = {"ln_1": (8,), "attn.c_attn": (8, 24), "attn.c_proj": (8, 8)}
    cells |= {"ln_2": (8,), "mlp.c_fc": (8, 32), "mlp.c_proj": (32, 8)}
    for layer in range(2):
        shapes[f"h.{layer}.attn.bias"] = (1, 1, 16, 16)
        for cell, shape in cells.items():
            shapes |= {f"h.{layer}.{cell}.weight": shape, f"h.{layer}.{cell}.bias": shape[-1:]}
    random = np.random.default_rng(0)
    return {name: random.normal(0, 0.5, shape).astype(bfloat16) for name, shape in shapes.items()}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "run.yaml").write_text(SCENARIO)
    (folder := tmp_path / "tiny").mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    save_file(gpt2_tensors(), folder / "model.safetensors")
    return folder


def test_fused_and_transposed_weights_are_taken_apart(folder):
    weights = {p.name: p.asnumpy() for p in load_pretrained(folder).get_parameters()}
    fused = gpt2_tensors()["h.1.attn.c_attn.weight"].astype(np.float32)
    np.testing.assert_array_equal(weights["layers.1.attention.k.weight"], fused[:, 8:16].T)


def test_verify_runs_the_weights_and_says_on_what(cli, folder):
    outcome = cli("verify", "run.yaml", "--weights", "tiny", "--json")
    assert (outcome.code, outcome.json["passed"]) == (0, True)
    assert "tiny, with random tokens (there is no tokenizer" in outcome.json["description"]
    assert "2 layers of width 8, float32" in outcome.json["results"][0]["verification"]["twin"]


def test_verify_reads_the_users_text(cli, folder):
    pytest.importorskip("tokenizers")
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    for repeats, code, words in ((9, 0, "with real text"), (1, 2, "text.txt: has 5 tokens")):
        (folder / "text.txt").write_text(" ".join(WORDS * repeats), encoding="utf-16")
        outcome = cli("verify", "run.yaml", "--weights", "tiny", "--text", "tiny/text.txt")
        assert (outcome.code, words in outcome.out + outcome.err) == (code, True)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"n_layer": 3}, "lacks h.2.ln_1.weight"),
        ({"n_layer": 1}, "is no part of the model"),
        ({"vocab_size": 31}, "wte.weight: has the shape [30, 8], but config.json implies [31, 8]"),
        ({"model_type": "bloom"}, "model_type: pipesim loads the weights of gpt2, llama"),
        ({"activation_function": "mish"}, "activation_function: unknown name"),
        ({"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx: "),
        ({"n_layer": 4000, "n_embd": 16384}, "use a smaller model"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(cli, folder, changes, words):
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    outcome = cli("verify", "run.yaml", "--weights", "tiny")
    assert outcome.code == 2
    assert words in outcome.err


def test_truncated_pickled_and_absent_weights_are_refused(cli, folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    assert "model.safetensors: is truncated" in cli("verify", "run.yaml", "--weights", "tiny").err
    file.rename(folder / "pytorch_model.bin")
    assert "holds no .safetensors" in cli("verify", "run.yaml", "--weights", "tiny").err
    assert "no such folder" in cli("verify", "run.yaml", "--weights", "elsewhere").err


def test_rounding_on_float32_weights_is_measured_against_float64(cli, folder):
    report = cli("verify", "run.yaml", "--weights", "tiny", "--precision", "--json").json[
        "precision"
    ]
    assert 1e-8 < report["computation"]["float32"]["typical"] < 1e-5


def test_three_heads_run_without_sequence_parallelism(cli, folder):
    (folder / "config.json").write_text(json.dumps(CONFIG | {"n_embd": 12, "n_head": 3}))
    wider = {8: 12, 24: 36, 32: 48}
    tensors = {
        n: np.resize(a, [wider.get(s, s) for s in a.shape]) for n, a in gpt2_tensors().items()
    }
    save_file(tensors, folder / "model.safetensors")
    scenario = {
        "model": {"layers": 2, "hidden": 64, "heads": 4, "vocab": 64},
        "cluster": {"accelerator": "h100", "devices": 4},
        "parallel": {"pp": 2, "tp": 2, "sequence_parallel": True},
        "training": {"seq_len": 128, "global_batch": 2},
        "schedules": "1f1b",
    }
    (folder / "run.yaml").write_text(json.dumps(scenario))
    verdict = cli("verify", "tiny/run.yaml", "--weights", "tiny", "--json").json
    assert verdict["passed"]
    assert "sequence parallelism" in verdict["results"][0]["verification"]["not_executed"]
