import pytest

from pipesim.formats.imports import import_text

RECIPE = """\
from torchtitan.models.deepseek_v3 import model_registry

WAYS: int = 2

def _deepen(config):
    config.parallelism.pipeline_parallel_degree = WAYS

def job():
    config = Trainer.Config(
        model_spec=model_registry("16B"),
        training=TrainingConfig(max_context_length=1024),
        parallelism=ParallelismConfig(tensor_parallel_degree=2, expert_parallel_degree=2),
    )
    {}
    return config
"""


def imported(statement):
    given = {"cluster.accelerator": "h100", "cluster.devices": 8}
    return import_text(RECIPE.format(statement), given)


@pytest.mark.parametrize(
    ("statement", "key", "value"),
    [
        ("_deepen(config)", "parallel.pp", 2),
        ("config.compile.enable_async_tensor_parallel = True", "parallel.tp_overlap", True),
        ("config.compile = CompileConfig(enable=True)", "training.compile", True),
        (
            "config.compile = CompileConfig(enable=True, components=['loss'])",
            "training.compile",
            None,
        ),
        ("config.compile = CompileConfig(enable=True)", "training.fused_loss", True),
        ("config.loss = ChunkedLossWrapper.Config()", "training.loss_chunks", 8),
        ("config.training.dtype = 'bfloat16'", "training.master_dtype", "none"),
        (
            "config.optimizer.implementation = 'fused_opt_states_bf16'",
            "training.moment_dtype",
            "bf16",
        ),
        ("config.optim = Optim([AdamW(moment_dtype='bfloat16')])", "training.moment_dtype", "bf16"),
        (
            "config.model_spec = model_registry('16B', moe_comm_backend='deepep')",
            "parallel.dispatcher",
            "deepep",
        ),
    ],
)
def test_a_statement_decides_a_key(statement, key, value):
    assert imported(statement).value(key) == value


@pytest.mark.parametrize(
    ("statement", "said"),
    [
        ("tune(config)", "lines [14] change nothing"),
        ("config.activation_checkpoint = MemoryBudgetAC.Config()", "memory_budget"),
        ("config.model_spec = model_registry('16B', moe_comm_backend='hybridep')", "hybridep"),
        ("config.model_spec = model_registry('16B', num_mtp_layers=1)", "num_mtp_layers"),
    ],
)
def test_what_is_not_followed_is_said(statement, said):
    found = imported(statement)
    assert said in str(found.notes() + found.missing_lines())
