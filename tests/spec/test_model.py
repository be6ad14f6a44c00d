import pytest

from pipesim.errors import ScenarioError
from pipesim.spec.model import Model
from pipesim.spec.section import preset_names

# Counted by instantiating each model in transformers, tied weights once.
PARAMETERS = {
    "deepseek-v2": 235_741_434_880,
    "deepseek-v2-lite": 15_706_484_224,
    "deepseek-v3": 671_026_404_352,
    "deepseek-v3.2": 671_877_929_216,
    "glm-4.5": 352_797_814_784,
    "glm-4.5-air": 106_852_245_504,
    "gpt-oss-120b": 116_829_156_672,
    "gpt-oss-20b": 20_914_757_184,
    "kimi-k2": 1_026_408_209_408,
    "llama2-70b": 68_976_648_192,
    "llama4-maverick": 400_711_848_960,
    "llama4-scout": 107_769_861_120,
    "minimax-m2": 228_689_748_992,
    "mixtral-8x22b": 140_630_071_296,
    "nemotron3-nano-30b-a3b": 31_577_937_344,
    "qwen2.5-32b": 32_763_876_352,
    "qwen2.5-72b": 72_706_203_648,
    "qwen2.5-7b": 7_615_616_512,
    "qwen3-next-80b-a3b": 79_674_391_296,
    "qwen3.5-35b-a3b": 34_660_610_688,
    "gpt3-175b": 174_604_259_328,
    "llama2-7b": 6_738_415_616,
    "llama3-405b": 405_853_388_800,
    "llama3-70b": 70_553_706_496,
    "llama3-8b": 8_030_261_248,
    "mixtral-8x7b": 46_702_792_704,
    "qwen3-0.6b": 596_049_920,
    "qwen3-1.7b": 1_720_574_976,
    "qwen3-14b": 14_768_307_200,
    "qwen3-235b-a22b": 235_093_634_560,
    "qwen3-30b-a3b": 30_532_122_624,
    "qwen3-32b": 32_762_123_264,
    "qwen3-4b": 4_022_468_096,
    "qwen3-8b": 8_190_735_360,
}


@pytest.mark.parametrize("name", preset_names("models"))
def test_a_preset_has_its_exact_count_and_a_source(name):
    model = Model.parse(name)
    assert model.parameters == PARAMETERS[name]
    assert model.source


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ({"layers": 10**6}, "model.layers"),
        ({"hidden": 10**9}, "model.hidden"),
        ({"hidden": -1}, "model.hidden"),
        ({"heads": 33}, "model.heads"),
        ({"kv_heads": 5}, "model.kv_heads"),
        ({"vocab": "1e400"}, "model.vocab"),
        ({"top_k": 2}, "model.top_k"),
        ({"shared_experts": 1}, "model.shared_experts"),
        ({"full_attention_every": 2}, "model.full_attention_every"),
        ({"hidden": 2**20, "ffn_hidden": 2**20, "experts": 2**16}, "model"),
    ],
)
def test_an_absurd_model_is_refused_by_key(change, key):
    with pytest.raises(ScenarioError) as caught:
        Model.parse({"preset": "llama3-8b"} | change, "model")
    assert caught.value.key == key
