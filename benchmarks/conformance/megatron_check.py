"""Gives each case to Megatron's own parser, validate_args and config classes, on CPU.

Needs megatron-core 0.21 on the path; its wheel has megatron.training. Only triton, Transformer
Engine's version and Adam's signature, and the GPU's generation are stood in for.

It reads the cases of run.py from standard input, and prints a verdict for each.
"""

import argparse
import contextlib
import io
import json
import logging
import os
import sys
import traceback
import typing
import warnings
from unittest.mock import MagicMock

import torch
import torch._dynamo

warnings.simplefilter("ignore")


def stand_in_for_triton():
    if sys.version_info < (3, 12):  # the wheel asks for 3.12, and needs only this of it
        typing.override = lambda function: function
    torch.compile = lambda function=None, **_: function or (lambda function: function)
    triton = MagicMock(__version__="3.5.0", __spec__=MagicMock())
    for name in ("triton", "triton.language", "triton.language.extra"):
        sys.modules[name] = triton


def main():
    stand_in_for_triton()
    import megatron.core.utils as utils
    from megatron.core import parallel_state
    from megatron.core.transformer.transformer_block import get_num_layers_to_build
    from megatron.training import argument_utils, arguments
    from packaging.version import Version

    utils.get_te_version = lambda: Version("2.19.0")
    sys.modules["transformer_engine.pytorch.optimizers"] = MagicMock(
        FusedAdam=lambda master_weight_dtype, exp_avg_dtype, exp_avg_sq_dtype, use_decoupled_grad: 0
    )

    logging.disable(logging.WARNING)
    parser = arguments.add_megatron_arguments(argparse.ArgumentParser(allow_abbrev=False))
    arguments.add_megatron_arguments = lambda _: parser  # building it takes a quarter second

    def check(case):
        os.environ.pop("CUDA_DEVICE_MAX_CONNECTIONS", None)
        os.environ.pop("NVTE_CPU_OFFLOAD_V1", None)
        os.environ.update(case["environment"], WORLD_SIZE=str(case["devices"]))
        arguments.get_device_arch_version = lambda: case["generation"]
        torch.cuda.get_device_capability = lambda *_: (case["generation"], 0)
        rest = [
            "--mock-data",
            "--tokenizer-type",
            "NullTokenizer",
            "--train-iters",
            "2",
            "--lr",
            "1e-4",
        ]
        rest.append("--no-rope-fusion")  # a kernel of Transformer Engine's
        sys.argv = ["pretrain_gpt.py", *case["flags"], *rest]
        errors = io.StringIO()
        try:
            with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(errors):
                args = arguments.validate_args(arguments.parse_args())
                kind = "hybrid" if args.hybrid_layer_pattern else "gpt"
                model = getattr(argument_utils, f"{kind}_config_from_args")(args)
                whole = argument_utils.pretrain_cfg_container_from_args(args, model)
                getattr(whole, "validate", lambda: None)()
        except SystemExit:
            return "REFUSED " + errors.getvalue().splitlines()[-1]
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            return f"REFUSED {os.path.basename(place.filename)}:{place.lineno} {error!r}"[:330]
        config, chunks = model.transformer, args.virtual_pipeline_model_parallel_size
        split = []
        parallel_state.set_virtual_pipeline_model_parallel_world_size(chunks)
        for chunk in range(0 if args.hybrid_layer_pattern else chunks or 1):
            for rank in range(args.pipeline_model_parallel_size):
                parallel_state.set_pipeline_model_parallel_rank(rank)
                split.append(get_num_layers_to_build(config, chunk if chunks else None, rank))
        if args.hybrid_layer_pattern:
            split = [len(stage) for stage in args.hybrid_layer_pattern.split("/")[0].split("|")]
        count = args.global_batch_size // args.micro_batch_size // args.data_parallel_size
        if (split, count) != (case["split"], case["microbatches"]):
            return f"DIFFERS split {split}, {count} micro-batches"
        return "ok"

    for case in json.load(sys.stdin):
        print("VERDICT", json.dumps(check(case)), flush=True)


if __name__ == "__main__":
    main()
