"""MindSpore's training stack, on numpy arrays."""

from pipesim.nn.cell import Cell
from pipesim.nn.checkpoint.copies import parameter_broadcast, sync_pipeline_shared_parameters
from pipesim.nn.checkpoint.placement import save_strategy
from pipesim.nn.checkpoint.strategy import merge_pipeline_strategys
from pipesim.nn.checkpoint.training import (
    load_checkpoint,
    load_param_into_net,
    load_segmented_checkpoints,
    save_checkpoint,
)
from pipesim.nn.checkpoint.transform import (
    rank_list_for_transform,
    transform_checkpoint_by_rank,
    transform_checkpoints,
)
from pipesim.nn.decoder.assembly import from_scenario
from pipesim.nn.decoder.transformer import Transformer
from pipesim.nn.description import describe
from pipesim.nn.layers.activations import GELU, Activation, ReLU, Sigmoid, SiLU, Tanh
from pipesim.nn.layers.containers import CellList, Residual, SequentialCell
from pipesim.nn.layers.dense import Dense, Flatten, LayerNorm, RMSNorm, TensorParallel
from pipesim.nn.layers.dropout import Dropout
from pipesim.nn.layers.embedding import Embedding
from pipesim.nn.layers.losses import CrossEntropyLoss, MSELoss
from pipesim.nn.optim.optimizers import SGD, Adam, AdamWeightDecay, Momentum
from pipesim.nn.parallel.auto_parallel import AutoParallel
from pipesim.nn.parallel.context import (
    get_auto_parallel_context,
    reset_auto_parallel_context,
    set_auto_parallel_context,
)
from pipesim.nn.parallel.context_keys import ParallelMode
from pipesim.nn.parallel.layout import Layout
from pipesim.nn.parallel.reducers import DistributedGradReducer, PipelineGradReducer
from pipesim.nn.parameter import Parameter
from pipesim.nn.tensor import Tensor
from pipesim.nn.training.clipping import clip_by_global_norm
from pipesim.nn.training.loss_scale import (
    DynamicLossScaleManager,
    DynamicLossScaleUpdateCell,
    FixedLossScaleManager,
    FixedLossScaleUpdateCell,
)
from pipesim.nn.training.own_loop import value_and_grad
from pipesim.nn.training.steps import (
    TrainGradAccuStepCell,
    TrainOneStepCell,
    TrainOneStepWithLossScaleCell,
)
from pipesim.nn.training.wrappers import (
    GradAccumulation,
    GradAccumulationCell,
    MicroBatchInterleaved,
    Pipeline,
    PipelineCell,
    WithLossCell,
)
from pipesim.runtime.mpi import MpiTransport

__all__ = [
    "GELU",
    "SGD",
    "Activation",
    "Adam",
    "AdamWeightDecay",
    "AutoParallel",
    "Cell",
    "CellList",
    "CrossEntropyLoss",
    "Dense",
    "DistributedGradReducer",
    "Dropout",
    "DynamicLossScaleManager",
    "DynamicLossScaleUpdateCell",
    "Embedding",
    "FixedLossScaleManager",
    "FixedLossScaleUpdateCell",
    "Flatten",
    "GradAccumulation",
    "GradAccumulationCell",
    "LayerNorm",
    "Layout",
    "MSELoss",
    "MicroBatchInterleaved",
    "Momentum",
    "MpiTransport",
    "ParallelMode",
    "Parameter",
    "Pipeline",
    "PipelineCell",
    "PipelineGradReducer",
    "RMSNorm",
    "ReLU",
    "Residual",
    "SequentialCell",
    "SiLU",
    "Sigmoid",
    "Tanh",
    "Tensor",
    "TensorParallel",
    "TrainGradAccuStepCell",
    "TrainOneStepCell",
    "TrainOneStepWithLossScaleCell",
    "Transformer",
    "WithLossCell",
    "clip_by_global_norm",
    "describe",
    "from_scenario",
    "get_auto_parallel_context",
    "load_checkpoint",
    "load_param_into_net",
    "load_segmented_checkpoints",
    "merge_pipeline_strategys",
    "parameter_broadcast",
    "rank_list_for_transform",
    "reset_auto_parallel_context",
    "save_checkpoint",
    "save_strategy",
    "set_auto_parallel_context",
    "sync_pipeline_shared_parameters",
    "transform_checkpoint_by_rank",
    "transform_checkpoints",
    "value_and_grad",
]
