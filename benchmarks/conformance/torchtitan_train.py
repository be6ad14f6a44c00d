"""Trains an exported TOML with torchtitan 0.2.2's own Trainer on CPU and gloo.

    python torchtitan_train.py DEVICES job.toml [more.toml ...]

Needs torchtitan==0.2.2, tyro, docstring-parser, typeguard, torchdata and einops (all --no-deps).
The llama3 flavour that the TOML names keeps its layer count and gets tiny widths.
"""

import dataclasses
import json
import os
import socket
import sys
import tempfile
import traceback
from unittest.mock import MagicMock, patch

import torch
import torch._dynamo
import torch._inductor.codecache
import torch.nn.attention.flex_attention
from torch.distributed.pipelining import PipelineStage

torch.compile = lambda function=None, **_: function or (lambda function: function)
for name in ("triton", "triton.language", "datasets", "datasets.distributed"):
    sys.modules[name] = MagicMock(__spec__=MagicMock(), __version__="3.5.0")
sys.modules["torch.utils.tensorboard"] = MagicMock()

device = MagicMock()
device.get_device_name.return_value = "cpu"
device.get_device_properties.return_value.total_memory = 2**30
device.memory_stats.return_value = {}
device.current_device.return_value = 0
probes = {"_get_available_device_type": lambda: "cpu", "_get_device_module": lambda _: device}
with patch.multiple(torch._utils, **probes):
    from torchtitan.tools import utils
utils.get_peak_flops = lambda _: 1e12

from torchtitan.config import ConfigManager  # noqa: E402
from torchtitan.protocols import train_spec  # noqa: E402
from torchtitan.tools.logging import init_logger  # noqa: E402
from torchtitan.train import Trainer  # noqa: E402


class Tokens:
    def __init__(self, job_config, **_):
        self.shape = (job_config.training.local_batch_size, job_config.training.seq_len)

    def __iter__(self):
        while True:
            tokens = torch.randint(8, self.shape)
            yield {"input": tokens}, tokens


def shrink():
    spec = train_spec.get_train_spec("llama3")
    small = {"dim": 32, "n_heads": 4, "n_kv_heads": 2, "vocab_size": 64, "multiple_of": 16}
    sizes = {name: dataclasses.replace(a, **small) for name, a in spec.model_args.items()}
    spec = dataclasses.replace(
        spec, model_args=sizes, build_dataloader_fn=Tokens, build_tokenizer_fn=None
    )
    train_spec.get_train_spec = lambda _: spec


def train(toml):
    init_logger()
    rest = [
        "--training.steps",
        "2",
        "--metrics.log_freq",
        "1",
        "--optimizer.implementation",
        "foreach",
    ]
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--job.config_file", toml, "--job.dump_folder", folder, *rest]
        trainer = Trainer(ConfigManager().parse_args(flags))
        order = record_passes()
        trainer.train()
        size = sum(p.numel() for part in trainer.model_parts for p in part.parameters())
        last_step = order[-len(dict.fromkeys(order)) :]
        print("VERDICT", json.dumps([int(os.environ["RANK"]), size, last_step]), flush=True)


def record_passes():
    """Forwards and backwards as they run. An input gradient counts as the backward."""
    order = []
    for letter, name in (("F", "forward_one_chunk"), ("B", "backward_one_chunk")):

        def recorded(stage, chunk, *args, letter=letter, run=getattr(PipelineStage, name), **keys):  # noqa: B008
            order.append(f"{stage.stage_index}{letter}{chunk}")
            return run(stage, chunk, *args, **keys)

        setattr(PipelineStage, name, recorded)
    return order


def launch(devices, toml):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    children = set()
    for rank in range(devices):
        if pid := os.fork():
            children.add(pid)
            continue
        os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(devices))
        status = 0
        try:
            train(toml)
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
    print("RESULT", toml, "FAILED" if failed else "trained", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    shrink()
    for toml in sys.argv[2:]:
        launch(int(sys.argv[1]), toml)
