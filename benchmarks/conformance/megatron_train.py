"""Trains an exported job with Megatron's own pretrain() on CPU and gloo, on random tokens.

    pipesim export tiny.yaml --to megatron > flags.txt
    python megatron_train.py DEVICES flags.txt [more-flags.txt ...]

Needs megatron-core 0.21 on the path. It imports once and forks the ranks, which meet on 127.0.0.1.
Each rank prints its parameter count and the order of its passes in the first step.
"""

import functools
import os
import shlex
import socket
import sys
import traceback
from unittest.mock import MagicMock

import torch
from megatron_check import stand_in_for_triton

WITHOUT_GPU = """--distributed-backend gloo --transformer-impl local --use-cpu-initialization
    --no-rope-fusion --no-persist-layer-norm --no-gradient-accumulation-fusion
    --no-masked-softmax-fusion --rerun-mode disabled --num-workers 0"""
RUN = "--mock-data --tokenizer-type NullTokenizer --lr 1e-2 --train-iters 3 --log-interval 1"
RUN += " --eval-iters 0 --eval-interval 100"


def on_cpu(function):
    def moved(value):
        is_cuda = isinstance(value, str | torch.device) and str(value).startswith("cuda")
        return "cpu" if is_cuda else value

    @functools.wraps(function)
    def call(*args, **keys):
        keys.pop("pin_memory", None)
        return function(*map(moved, args), **{key: moved(value) for key, value in keys.items()})

    return call


def pretend_cpu_is_cuda():
    for name in [
        "tensor",
        "empty",
        "zeros",
        "ones",
        "full",
        "arange",
        "randn",
        "rand",
        "zeros_like",
        "empty_like",
    ]:
        setattr(torch, name, on_cpu(getattr(torch, name)))
    torch.Tensor.to = on_cpu(torch.Tensor.to)
    torch.Tensor.cuda = torch.nn.Module.cuda = lambda self, *_, **__: self
    real_type = torch.Tensor.type
    torch.Tensor.type = lambda self, *args, **keys: (
        real_type(self, *args, **keys)
        if args or keys
        else real_type(self).replace("torch.", "torch.cuda.")
    )
    cuda = torch.cuda
    cuda.device_count = lambda: 1
    cuda.current_device = lambda: "cpu"
    cuda.get_device_capability = lambda *_: (9, 0)
    cuda.get_device_properties = lambda *_: MagicMock(major=9)
    cuda.is_current_stream_capturing = lambda: False
    for name in ["synchronize", "set_device", "empty_cache", "manual_seed"]:
        setattr(cuda, name, lambda *_, **__: None)
    for name in ["Stream", "Event", "stream", "current_stream", "default_stream", "nvtx"]:
        setattr(cuda, name, MagicMock())


class TorchOnCpu:
    """For a module that builds torch.device("cuda", index) itself."""

    def __getattr__(self, name):
        return (lambda *_: torch.device("cpu")) if name == "device" else getattr(torch, name)


class Tokens(torch.utils.data.Dataset):
    def __len__(self):
        return 10_000

    def __getitem__(self, index):
        return index


def train():
    from megatron.core.enums import ModelType
    from megatron.core.pipeline_parallel import schedules
    from megatron.training import argument_utils, arguments, global_vars, pretrain

    args = arguments.parse_and_validate_args()
    config = argument_utils.pretrain_cfg_container_from_args(
        args, argument_utils.gpt_config_from_args(args)
    )
    global_vars.set_run_config(config)
    order, parameters, backward = [], {}, schedules.backward_step
    schedules.backward_step = lambda *a, **k: (order.append("B"), backward(*a, **k))[1]

    def forward_step(_, model):
        order.append("F")
        parameters[id(model)] = sum(p.numel() for p in model.parameters())
        length = args.seq_length // args.context_parallel_size
        positions = torch.arange(length).repeat(args.micro_batch_size, 1)
        tokens = positions % args.vocab_size
        losses = model(tokens, positions, None, labels=tokens)
        return losses, lambda losses: (losses.mean(), {"lm loss": losses.mean().detach().view(1)})

    def datasets(*_, vp_stage=None):
        return Tokens(), None, None

    datasets.is_distributed = True
    try:
        pretrain(config, datasets, ModelType.encoder_or_decoder, forward_step)
    finally:
        step = "".join(order[: len(order) // args.train_iters])
        print(f"RANK {args.rank} parameters {list(parameters.values())} order {step}", flush=True)


def main(devices, *files):
    stand_in_for_triton()
    pretend_cpu_is_cuda()
    from megatron.core.models.common.embeddings import rotary_pos_embedding
    from megatron.core.tensor_parallel import random
    from megatron.training import initialize, training

    rotary_pos_embedding.torch = TorchOnCpu()
    random._get_cuda_rng_state = lambda *_, **__: torch.get_rng_state()
    random._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)
    torch.cuda.get_rng_state = random._get_cuda_rng_state
    torch.cuda.set_rng_state = random._set_cuda_rng_state
    training.initialize_megatron = functools.partial(
        initialize.initialize_megatron, allow_no_cuda=True, skip_dependency_compilation=True
    )
    training.set_jit_fusion_options = training.warmup_training_kernels = lambda *_, **__: None
    trained = [launch(devices, name) for name in files]
    sys.exit(not all(trained))


def launch(devices, flags_file):
    with open(flags_file) as file:
        flags = shlex.split(file.read())
    sys.argv = ["pretrain_gpt.py", *flags, *WITHOUT_GPU.split(), *RUN.split()]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(WORLD_SIZE=devices, CUDA_DEVICE_MAX_CONNECTIONS="1")
    torch.set_num_threads(1)
    children = set()
    for rank in range(int(devices)):
        if pid := os.fork():
            children.add(pid)
            continue
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
        status = 0
        try:
            train()
        except BaseException:
            traceback.print_exc()
            status = 1
        sys.stdout.flush()
        os._exit(status)
    failed = False
    while children:
        pid, status = os.wait()
        children.discard(pid)
        if status and not failed:
            failed = True
            for pid in children:
                os.kill(pid, 9)
    print("RESULT", flags_file, "FAILED" if failed else "trained", flush=True)
    return not failed


if __name__ == "__main__":
    main(*sys.argv[1:])
