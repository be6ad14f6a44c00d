"""Pipelined loss and gradients against the transformers library's, on the full batch."""

from functools import partial

import numpy as np
import pytest
from safetensors.numpy import save_file

import pipesim
from pipesim.diff.diagnose import diagnose
from pipesim.resolve import simulate_scenario
from pipesim.verification.checks import execute
from pipesim.verification.pretrained.twin import RealTwins

HUB_IDS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
LLAMA = SIZES | {"intermediate_size": 48, "num_key_value_heads": 2}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
TINY = {
    "gpt2": SIZES | {"n_positions": 20, "bos_token_id": 0, "eos_token_id": 0},
    "llama": LLAMA | {"rope_scaling": LLAMA3_ROPE, "mlp_bias": True},
    "mistral": LLAMA
    | {"sliding_window": 5, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    "qwen2": LLAMA | {"tie_word_embeddings": True, "rope_theta": 500.0},
    "qwen3": LLAMA | {"head_dim": 16},
}


@pytest.fixture(scope="module")
def libraries():
    return pytest.importorskip("torch"), pytest.importorskip("transformers")


def twin_with(weights, schedule, dp=1, tp=1):
    scenario = {
        "model": "llama3-8b",
        "cluster": {"accelerator": "h100", "devices": 2 * dp * tp},
        "parallel": {"pp": 2, "tp": tp},
        "training": {"seq_len": 128, "global_batch": 4 * dp},
        "schedules": schedule,
    }
    twins = RealTwins(str(weights))
    return twins, twins(simulate_scenario(pipesim.load(scenario), "fast")[0])


def their_step(torch, model, twin, stock_loss=False):
    """The library's own loss, and the gradients by stored name.

    Without `stock_loss`, these come from its logits through `logsumexp`. PyTorch's fused float32
    cross-entropy, over 50,000 classes, alone moves some gradients by several 1e-4 on a CPU.
    """
    tokens = torch.tensor(np.pad(twin.tokens, ((0, 0), (0, 1))))
    labels = torch.tensor(np.pad(twin.labels, ((0, 0), (1, 0)), constant_values=-100))
    output = model.eval()(tokens, labels=labels)  # it shifts the labels itself
    logits = output.logits[:, :-1].flatten(0, 1)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))  # as the library does
    logs = logits - logits.logsumexp(-1, keepdim=True)
    exact = torch.nn.functional.nll_loss(logs, labels[:, 1:].flatten())
    (output.loss if stock_loss else exact).backward()
    gradients = {name: p.grad.float().numpy() for name, p in model.named_parameters()}
    return output.loss.item(), gradients


def distances(actual, expected):
    return [np.linalg.norm(actual[n] - g) / np.linalg.norm(g) for n, g in expected.items()]


def largest_error(torch, model, twins, twin):
    """Over the loss and over the tensors, each relative to its norm."""
    loss, expected = their_step(torch, model, twin)
    run, family = execute(twin), twins.checkpoint.family
    expected = {name.removeprefix(family.prefix): value for name, value in expected.items()}
    actual = {name: np.zeros_like(value) for name, value in expected.items()}
    for name, gradient in run.gradients.items():
        assert gradient.dtype == np.float32
        place = family.place(name)
        place.take(actual[place.name])[...] = gradient
    return np.max([*distances(actual, expected), abs(run.loss / loss - 1)])


@pytest.mark.parametrize("family", TINY)
def test_a_tiny_random_model_of_each_family(libraries, tmp_path, family):
    torch, transformers = libraries
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **TINY[family])
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():  # fresh biases and norms are 0 and 1, which would hide a mix-up
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path, max_shard_size="40KB")
    assert largest_error(torch, model, *twin_with(tmp_path, "zb-v", dp=2, tp=2)) < 1e-4


@pytest.mark.download
@pytest.mark.parametrize("schedule", ["1f1b", "zb-v"])
@pytest.mark.parametrize("hub_id", HUB_IDS)
def test_real_weights_and_real_text(libraries, hub_id, schedule):
    torch, transformers = libraries
    twins, twin = twin_with(hub_id, schedule)
    assert twins.subject.endswith("real text")
    model = transformers.AutoModelForCausalLM.from_pretrained(hub_id, dtype=torch.float32)
    error = largest_error(torch, model, twins, twin)
    print(f"{hub_id}, {schedule}: {error:.1e}")
    assert error < 1e-4


@pytest.mark.download
@pytest.mark.parametrize("hub_id", HUB_IDS)
def test_against_their_model_in_float64(libraries, hub_id):
    """It also prints how far their own float32 step is from that."""
    torch, transformers = libraries
    twins, twin = twin_with(hub_id, "1f1b")
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, hub_id)
    error = largest_error(torch, load(dtype=torch.float64), twins, twin)
    exact = their_step(torch, load(dtype=torch.float64), twin)[1]
    stock = their_step(torch, load(dtype=torch.float32), twin, stock_loss=True)[1]
    print(f"{hub_id}, from float64: ours {error:.1e}, theirs {max(distances(stock, exact)):.1e}")
    assert error < 1e-4


@pytest.mark.download
@pytest.mark.parametrize("hub_id", HUB_IDS)
def test_diff_accepts_pytorchs_bfloat16_on_real_weights(libraries, tmp_path, hub_id):
    torch, transformers = libraries
    _, twin = twin_with(hub_id, "1f1b")
    exact, rounded, doubled = (tmp_path / f"{name}.safetensors" for name in "abc")
    for dtype, file in ((torch.float32, exact), (torch.bfloat16, rounded)):
        model = transformers.AutoModelForCausalLM.from_pretrained(hub_id, dtype=dtype)
        gradients = their_step(torch, model, twin)[1]
        save_file(gradients, file)
    save_file({name: 2 * gradient for name, gradient in gradients.items()}, doubled)
    diagnosis = diagnose(exact, rounded)
    print(f"{hub_id}: {diagnosis.summary}")
    assert diagnosis.findings == ()
    (finding,) = diagnose(exact, doubled).findings
    assert finding.ratio == pytest.approx(2, rel=0.05)
