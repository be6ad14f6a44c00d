import gzip
import json
import operator
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import pipesim
from pipesim.errors import InputError
from pipesim.formats.hf.classic import CLASSIC
from pipesim.formats.hf.config import model_settings
from pipesim.formats.hf.families import FAMILIES, SAME_LAYERS
from pipesim.spec.model import Model
from pipesim.spec.section import preset_names

CONFIG = Path(__file__).parent.parent / "data" / "imports" / "config.json"
# Embedding; four layers of attention with biases, an MLP and two norms; the last norm.
PARAMETERS = 64_000 + 4 * (65 * 96 + 64 * 64 + 3 * 64 * 160 + 128) + 64
SIZES = {"num_hidden_layers": 4, "hidden_size": 96, "num_attention_heads": 8, "vocab_size": 304}


@pytest.fixture
def read(tmp_path):
    def model(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return Model.parse(model_settings("config.json", tmp_path)[0])

    return model


def scenario(model):
    return {
        "model": model,
        "cluster": {"accelerator": "h100", "devices": 2},
        "parallel": {"pp": 2},
        "training": {"seq_len": 128, "global_batch": 4},
    }


@pytest.mark.parametrize("reference", [CONFIG, CONFIG.parent])
def test_a_scenario_takes_a_config_or_its_folder(reference):
    model = pipesim.load(scenario(str(reference))).model
    assert (model.parameters, model.sliding_window) == (PARAMETERS, None)


def test_a_hub_id_downloads_only_the_config(monkeypatch):
    asked = []
    hub = SimpleNamespace(hf_hub_download=lambda *names: asked.append(names) or CONFIG)
    monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
    assert pipesim.load(scenario("some-lab/tiny")).model.parameters == PARAMETERS
    assert asked == [("some-lab/tiny", "config.json")]


def test_a_hub_id_without_the_extra_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(pipesim.ScenarioError, match=r"\[hub\]"):
        pipesim.load(scenario("some-lab/tiny"))


@pytest.mark.download
def test_gpt2_from_the_hub():
    assert pipesim.load(scenario("openai-community/gpt2")).model.parameters == 124_439_808


def test_a_nested_config_takes_its_familys_defaults(read):
    text = {"hidden_size": 5376, "intermediate_size": 21504, "num_hidden_layers": 62}
    text |= {"num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 128}
    model = read({"model_type": "gemma3", "text_config": text, "vision_config": {"size": 1}})
    assert model.parameters == 27_009_346_304
    assert [layer.parts[0].window for layer in model.spec.layers[4:6]] == [4096, None]
    assert "without the vision tower" in model.source


def test_listed_layer_types_override_the_pattern(read):
    kinds = ["sliding_attention"] * 3 + ["full_attention"]
    model = read({"model_type": "gemma2", "layer_types": kinds} | SIZES)
    assert model.full_attention_every == 4


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ({"model_type": "mamba"} | SIZES, "model_type: 'mamba' is not a family"),
        (SIZES, "model_type: missing"),
        ({"model_type": "qwen2_vl"} | SIZES, "intermediate_size: missing"),
        ({"model_type": "llama", "hidden_size": 64}, "num_hidden_layers: missing"),
        ({"model_type": "llama"} | SIZES | {"hidden_size": "wide"}, "hidden_size: expected"),
        ({"model_type": "llama", "intermediate_size": 0} | SIZES, "intermediate_size: expected"),
        ({"model_type": "qwen3_moe", "decoder_sparse_step": 2} | SIZES, "decoder_sparse_step"),
        ({"model_type": "opt", "word_embed_proj_dim": 8} | SIZES, "word_embed_proj_dim"),
        ([1], "expected keys"),
    ],
)
def test_what_cannot_be_counted_is_refused(read, config, said):
    with pytest.raises(InputError, match=f"config.json: {said}"):
        read(config)


def counted_by_transformers(config):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    with torch.device("meta"):
        built = transformers.AutoConfig.for_model(**config)
        return transformers.AutoModelForCausalLM.from_config(built).num_parameters()


OPTIONS = {
    **dict.fromkeys(("attention_bias", "mlp_bias", "bias", "use_qk_norm"), True),
    **dict.fromkeys(("use_bias", "enable_bias", "multi_query", "qkv_bias"), False),
    "num_key_value_heads": 2,
    "head_dim": 16,
    "intermediate_size": 80,
    "n_inner": 80,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
    "q_lora_rank": None,
    "new_decoder_architecture": True,
    "num_kv_heads": 4,
    "first_k_dense_replace": 2,
}


@pytest.mark.parametrize("varied", [False, True], ids=["defaults", "options"])
@pytest.mark.parametrize("family", CLASSIC)
def test_each_family_counts_as_transformers_does(read, family, varied):
    config = {"model_type": family, **SIZES, "num_attention_heads": 96, "hidden_size": 192}
    config |= {"pad_token_id": 0, "num_experts_per_tok": 2}
    if varied:
        tied = FAMILIES[family].defaults.get("tied_embeddings", False)
        config |= OPTIONS | FAMILIES[family].only | {"tie_word_embeddings": not tied}
    if family.startswith("deepseek"):
        config["num_key_value_heads"] = 96
    if family == "falcon":
        config.pop("head_dim", None)
        config.pop("num_key_value_heads", None)
    assert read(config).parameters == counted_by_transformers(config)


@pytest.mark.parametrize("name", [name for name in SAME_LAYERS if name.endswith("_text")])
def test_the_text_part_of_a_multimodal_model_counts_as_transformers_does(read, name):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    text = {"model_type": name, **SIZES, "intermediate_size": 80, "num_key_value_heads": 2}
    text |= {"head_dim": 12, "num_experts": 8, "n_routed_experts": 8, "moe_intermediate_size": 32}
    with torch.device("meta"):
        headless = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(**text))
    model = read({"text_config": text, "tie_word_embeddings": True})
    assert model.parameters == headless.num_parameters()


SHAPES = [
    json.loads(line)
    for line in gzip.decompress(
        (CONFIG.parent.parent / "model-shapes.jsonl.gz").read_bytes()
    ).splitlines()
]


@pytest.mark.parametrize("shape", SHAPES, ids=operator.itemgetter("model"))
def test_current_families_have_the_counts_that_transformers_gave(read, shape):
    model = read(shape["config"])
    assert model.parameters == shape["parameters"]
    assert (
        read({"model_type": "any_vl", "text_config": shape["config"]}).spec.layers
        == model.spec.layers
    )
    job = scenario(model.model_dump(exclude_defaults=True)) | {"schedules": "1f1b"}
    assert pipesim.simulate(job)[0].step_time_s > 0


@pytest.mark.parametrize(
    "family",
    sorted(FAMILIES.keys() - CLASSIC.keys() - {"hunyuan_v1_moe", "qwen4_text", "qwen4_moe_text"}),
)
def test_a_nested_config_that_states_nothing_has_the_defaults_of_its_class(read, family):
    shape = next(shape for shape in SHAPES if shape["model"] == f"{family}-1")
    assert read({"text_config": {"model_type": family}}).parameters == shape["parameters"]


def test_an_unknown_type_suggests_no_other(read):
    with pytest.raises(InputError) as error:
        read({"model_type": "llama5"} | SIZES)
    assert "mapping" in str(error.value) and "mixtral" not in str(error.value)


def test_prediction_layers_are_off_and_noted():
    loaded = pipesim.load(scenario("deepseek-v3"))
    assert loaded.model.mtp_layers == 0 and "mtp_layers: 1" in loaded.not_modelled[0]
    assert not loaded.changed({"model.mtp_layers": 1}).not_modelled


PUBLISHED_BILLIONS = {
    "deepseek-v2": 236,
    "deepseek-v2-lite": 15.7,
    "deepseek-v3": 671,
    "gpt3-175b": 175,
    "mixtral-8x7b": 46.7,
    "mixtral-8x22b": 141,
    "deepseek-v3.2": 671.9,
    "kimi-k2": 1026,
    "glm-4.5": 353,
    "glm-4.5-air": 106,
    "gpt-oss-20b": 20.9,
    "gpt-oss-120b": 116.8,
    "llama4-scout": 107.8,
    "llama4-maverick": 400.7,
    "qwen3-next-80b-a3b": 79.7,
    "qwen3.5-35b-a3b": 34.7,
    "minimax-m2": 228.7,
    "nemotron3-nano-30b-a3b": 31.6,
    "qwen2.5-7b": 7.62,
    "qwen2.5-32b": 32.8,
    "qwen2.5-72b": 72.7,
    "llama2-7b": 6.74,
    "llama2-70b": 69,
    "llama3-8b": 8.03,
    "llama3-70b": 70.6,
    "llama3-405b": 405.9,
    "qwen3-0.6b": 0.596,
    "qwen3-1.7b": 1.72,
    "qwen3-4b": 4.02,
    "qwen3-8b": 8.19,
    "qwen3-14b": 14.8,
    "qwen3-32b": 32.8,
    "qwen3-30b-a3b": 30.5,
    "qwen3-235b-a22b": 235,
}


@pytest.mark.parametrize("name", preset_names("models"))
def test_each_preset_has_its_published_size(name):
    assert Model.parse(name).parameters / 1e9 == pytest.approx(PUBLISHED_BILLIONS[name], rel=0.01)
