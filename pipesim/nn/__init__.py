"""MindSpore's training stack, on numpy arrays."""

import numpy as np

from pipesim.nn import ops
from pipesim.nn.cell import Cell
from pipesim.nn.checkpoint.copies import parameter_broadcast, sync_pipeline_shared_parameters
from pipesim.nn.checkpoint.placement import save_strategy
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
from pipesim.nn.functional import methods
from pipesim.nn.functional.control import jit
from pipesim.nn.layers.activations import GELU, Activation, ReLU, Sigmoid, SiLU, Tanh
from pipesim.nn.layers.containers import CellList, Identity, Residual, SequentialCell
from pipesim.nn.layers.dense import Dense, Flatten, LayerNorm, RMSNorm, TensorParallel
from pipesim.nn.layers.dropout import Dropout
from pipesim.nn.layers.embedding import Embedding
from pipesim.nn.layers.functions import CELLS, LossBase, PReLU
from pipesim.nn.layers.images import (
    AvgPool1d,
    AvgPool2d,
    BatchNorm1d,
    BatchNorm2d,
    Conv1d,
    Conv2d,
    Conv3d,
    GroupNorm,
    MaxPool1d,
    MaxPool2d,
)
from pipesim.nn.layers.losses import CrossEntropyLoss, MSELoss
from pipesim.nn.optim.optimizers import SGD, Adam, AdamWeightDecay, Momentum
from pipesim.nn.parallel.auto_parallel import AutoParallel
from pipesim.nn.parallel.communication import GlobalComm, get_group_size, get_rank, init
from pipesim.nn.parallel.context import (
    auto_parallel_context,
    get_auto_parallel_context,
    get_context,
    reset_auto_parallel_context,
    set_algo_parameters,
    set_auto_parallel_context,
    set_context,
    set_op_strategy_config,
)
from pipesim.nn.parallel.context_keys import ParallelMode
from pipesim.nn.parallel.layout import Layout
from pipesim.nn.parallel.reducers import DistributedGradReducer, PipelineGradReducer
from pipesim.nn.parallel.strategy import merge_pipeline_strategys
from pipesim.nn.parameter import Parameter, ParameterTuple, initializer
from pipesim.nn.tensor import Tensor
from pipesim.nn.training.clipping import clip_by_global_norm
from pipesim.nn.training.loss_scale import (
    DynamicLossScaleManager,
    DynamicLossScaleUpdateCell,
    FixedLossScaleManager,
    FixedLossScaleUpdateCell,
)
from pipesim.nn.training.own_loop import grad, value_and_grad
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
from pipesim.runtime.messages.mpi import MpiTransport
from pipesim.runtime.precision import bfloat16

float16, float32, float64, bool_ = np.float16, np.float32, np.float64, np.bool_
int8, int16, int32, int64, uint8 = np.int8, np.int16, np.int32, np.int64, np.uint8
GRAPH_MODE, PYNATIVE_MODE = range(2)
methods.install()
globals().update(CELLS)

__all__ = [
    "GELU",
    "GRAPH_MODE",
    "PYNATIVE_MODE",
    "SGD",
    "Activation",
    "Adam",
    "AdamWeightDecay",
    "AutoParallel",
    "AvgPool1d",
    "AvgPool2d",
    "BatchNorm1d",
    "BatchNorm2d",
    "Cell",
    "CellList",
    "Conv1d",
    "Conv2d",
    "Conv3d",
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
    "GlobalComm",
    "GradAccumulation",
    "GradAccumulationCell",
    "GroupNorm",
    "Identity",
    "LayerNorm",
    "Layout",
    "LossBase",
    "MSELoss",
    "MaxPool1d",
    "MaxPool2d",
    "MicroBatchInterleaved",
    "Momentum",
    "MpiTransport",
    "PReLU",
    "ParallelMode",
    "Parameter",
    "ParameterTuple",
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
    "auto_parallel_context",
    "bfloat16",
    "bool_",
    "clip_by_global_norm",
    "describe",
    "float16",
    "float32",
    "float64",
    "from_scenario",
    "get_auto_parallel_context",
    "get_context",
    "get_group_size",
    "get_rank",
    "grad",
    "init",
    "initializer",
    "int8",
    "int16",
    "int32",
    "int64",
    "jit",
    "load_checkpoint",
    "load_param_into_net",
    "load_segmented_checkpoints",
    "merge_pipeline_strategys",
    "ops",
    "parameter_broadcast",
    "rank_list_for_transform",
    "reset_auto_parallel_context",
    "save_checkpoint",
    "save_strategy",
    "set_algo_parameters",
    "set_auto_parallel_context",
    "set_context",
    "set_op_strategy_config",
    "sync_pipeline_shared_parameters",
    "transform_checkpoint_by_rank",
    "transform_checkpoints",
    "uint8",
    "value_and_grad",
]
__all__ += list(CELLS)
