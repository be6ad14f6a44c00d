"""Gives exported recipes to current torchtitan's own config loader and layer split.

    python torchtitan_load.py FOLDER MODULE [MODULE ...]

Training needs a newer PyTorch than pipesim tests with, so nothing is trained. Kernels, data
libraries and the names that this PyTorch lacks are stood in for.
"""

import importlib.abc
import importlib.machinery
import json
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch._dynamo
import torch._inductor.codecache
import torch.nn.attention.flex_attention
import torch.utils.flop_counter  # noqa: F401  (before the stand-in for triton exists)

ABSENT = (
    *("triton", "datasets", "grain", "renderers", "attn_gym", "tensorboard", "wandb", "pyarrow"),
    *("torch_checkpointing", "torch.utils.tensorboard", "torchtitan.models.common.dist_moe"),
)


class StandIns(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if any(name == absent or name.startswith(f"{absent}.") for absent in ABSENT):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return MagicMock(__spec__=spec, __path__=[], __version__="3.5.0")

    def exec_module(self, module):
        pass


def main(folder, *modules):
    sys.path.insert(0, folder)
    sys.meta_path.insert(0, StandIns())
    from torchtitan.config.loader import ConfigLoader
    from torchtitan.distributed import pipeline_parallel

    for module in modules:
        try:
            config = ConfigLoader().load(["--module", module, "--config", "job"])
            config.__post_init__()
            degrees = config.parallelism
            ranks = SimpleNamespace(pp=degrees.pipeline_parallel_degree)
            sizes = pipeline_parallel._get_pipeline_metadata(ranks, degrees, config.model)
            parts = degrees.pipeline_parallel_module_fqns_per_model_part
            parts = parts or pipeline_parallel._generate_llm_fqn_per_model_part(*sizes)
            split = [sum(name.startswith("layers.") for name in part) for part in parts]
            verdict = [split, degrees.num_pp_microbatches, parts[-1][-1]]
        except Exception as error:
            verdict = repr(error)[:300]
        print("VERDICT", json.dumps(verdict), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
