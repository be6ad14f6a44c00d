import numpy as np
import pytest
from safetensors.numpy import save_file

SCENARIO = """
model: {layers: 8, hidden: 64, heads: 4, vocab: 128}
cluster: {accelerator: h100, devices: 12}
parallel: {pp: 4}
training: {seq_len: 100, global_batch: 24, dtype: fp32}
schedules: [1f1b]
"""  # dp 3, 8 micro-batches


@pytest.fixture
def gradients():
    """Random gradients of an eight-layer model, under Hugging Face's names."""
    shapes = {"model.embed_tokens.weight": (128, 16)}
    for layer in range(8):
        shapes[f"model.layers.{layer}.input_layernorm.weight"] = (16,)
        shapes[f"model.layers.{layer}.mlp.up_proj.weight"] = (32, 16)
    shapes |= {"model.norm.weight": (16,), "lm_head.weight": (128, 16)}

    def make(seed=0, dtype=np.float32):
        random = np.random.default_rng(seed)
        return {name: random.normal(size=shape).astype(dtype) for name, shape in shapes.items()}

    return make


@pytest.fixture
def diff(cli, tmp_path):
    """Dump both and compare them. With `scenario`, each of its entries is a `--set`."""

    def run(reference, candidate, *options, scenario=(), as_json=True):
        save_file(reference, tmp_path / "reference.safetensors")
        np.savez(tmp_path / "candidate.npz", **candidate)
        if scenario is not None:
            (tmp_path / "run.yaml").write_text(SCENARIO)
            options += ("--scenario", "run.yaml", *(f"--set={change}" for change in scenario))
        return cli(
            "diff", "reference.safetensors", "candidate.npz", *options, *["--json"] * as_json
        )

    return run
