"""What every formula needs to know of a job, whatever its split into stages."""

from __future__ import annotations

from pipesim.cost.kernels import Kernels, rounded_up
from pipesim.cost.network import Network
from pipesim.cost.software import FP8_RECIPES, as_run, graphed_modules
from pipesim.spec.job import Workload
from pipesim.spec.profiles import Framework

FP32_BYTES = 4
# FP8 is only the products' inputs.
BYTES_OF_DTYPE = {"fp32": FP32_BYTES, "bf16": 2, "fp16": 2, "fp8": 2}


class Setup:
    """Sizes are for one device and one slice of a micro-batch, with the defaults filled in."""

    def __init__(self, work: Workload, framework: Framework, ranks: int) -> None:
        framework = as_run(framework, work)
        self.work, self.framework, self.model, self.ranks = work, framework, work.model, ranks
        self.devices = ranks * work.rank_devices
        self.kernels = Kernels(work, framework, self.devices)
        self.network = Network(work, framework, ranks)
        self.tensor_group = self.network.group(work.tp, 1)
        self.context_group = self.network.group(work.cp, work.tp)
        self.launch_s = framework.launch_us * 1e-6 / work.accelerator.host_speed
        self.graphed = graphed_modules(work)
        self.fuses_experts = "full_iteration" in self.graphed  # which dropless routing needs
        self.named_modules = self.graphed.union(work.recompute_modules)

        self.fp8 = work.dtype == "fp8"
        self.recipe = FP8_RECIPES[work.fp8_recipe]
        self.value_bytes = BYTES_OF_DTYPE[work.dtype]
        in_fp16 = work.dtype == "fp16" and framework.fp16_gradients
        self.gradient_bytes = BYTES_OF_DTYPE[work.gradient_dtype or ("fp16" if in_fp16 else "fp32")]
        self.reduce_bytes = (
            BYTES_OF_DTYPE[work.reduce_dtype] if work.reduce_dtype else self.gradient_bytes
        )
        self.moment_bytes = 2 * BYTES_OF_DTYPE[work.moment_dtype]  # Adam keeps two
        self.master_bytes = work.master_bytes(framework)
        self.fused_loss = framework.fused_loss if work.fused_loss is None else work.fused_loss
        self.dropout = work.has_dropout(framework)

        self.sequence_parallel = work.sequence_parallel and work.tp > 1
        self.sequences = work.micro_batch // work.interleave_num
        self.tokens = self.sequences * work.seq_len / work.cp
        self.own_tokens = self.tokens / (work.tp if self.sequence_parallel else 1)
        self.vocab_ranks = ranks if work.vocab_parallel else 1  # that share the embedding and head
        own_vocab = work.model.vocab / (work.tp * self.vocab_ranks)
        self.vocab = rounded_up(own_vocab, framework.vocab_multiple)
        self.hidden_bytes = self.tokens * work.model.hidden * self.value_bytes
        self.own_hidden_bytes = self.own_tokens * work.model.hidden * self.value_bytes
