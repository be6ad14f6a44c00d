"""Seconds of single kernels on one device, from their FLOPs and bytes."""

from __future__ import annotations

import math

from pipesim.spec.job import Workload
from pipesim.spec.profiles import Accelerator, Framework

# By what a matrix's width is no multiple of: tensor cores need 8 elements, whole loads 32.
UNALIGNED_SLOWDOWNS = ((8, 2.0), (32, 1.25))
TILE_WIDTH = 64
ATTENTION_TILE_WIDTH = 32  # flash kernels exist for head sizes that are multiples of this
ATTENTION_FULL_WIDTH = 2 * 128  # keys and values of the head size that they are best at
ATTENTION_IDLE_ROWS = 4096  # queries forgone in the last wave, about 32 for each multiprocessor
BACKWARD_ATTENTION_FLOPS = 2.5  # five products against the forward's two


def peak_flops(accelerator: Accelerator, dtype: str) -> float:
    """fp32 is taken to run as TF32, at half the 16-bit rate."""
    if dtype == "fp8" and accelerator.fp8_tflops:
        return accelerator.fp8_tflops * 1e12
    return accelerator.bf16_tflops * (0.5e12 if dtype == "fp32" else 1e12)


def rounded_up(size: float, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple


class Kernels:
    def __init__(self, work: Workload, framework: Framework, devices: int) -> None:
        device, dtype = work.accelerator, work.dtype
        # Devices wait for each other, so the slowest sets the pace: the mean largest of normals.
        pace = device.speed / (1 + device.speed_spread * math.sqrt(2 * math.log(devices)))
        peak = peak_flops(device, "bf16" if dtype == "fp8" else dtype)
        matmul_pace = pace * framework.matmul_speed
        self._matmul_flops = peak * min(1, matmul_pace * device.matmul_efficiency)
        self._fp8_flops = peak_flops(device, "fp8") * min(1, matmul_pace * device.fp8_efficiency)
        scaled_blocks = {"blockwise": framework.blockwise_speed, "mxfp8": framework.mxfp8_speed}
        self._fp8_flops *= scaled_blocks.get(work.fp8_recipe, 1)
        self._grouped_speed, self._expert_s = device.grouped_speed, framework.expert_us * 1e-6
        if "full_iteration" in work.cuda_graphs:
            self._grouped_speed, self._expert_s = (
                self._grouped_speed * framework.fused_expert_speed,
                0,
            )
        self._softmax_share, self._wide_head_speed = device.softmax_share, device.wide_head_speed
        attention = (
            device.attention_efficiency
            if framework.native_attention
            else device.portable_attention_efficiency
        )
        self._attention_flops = peak * min(1, pace * framework.attention_speed * attention)
        # Starting a row of tiles takes a fixed time, in which a faster kernel would do more keys.
        self._ramp_keys = device.attention_ramp_keys * attention / device.attention_efficiency
        self._bytes_per_s = device.memory_gb_per_s * 1e9 * min(1, pace * device.memory_efficiency)
        self._start_s = device.kernel_us * 1e-6
        self._ramp_depth = device.matmul_ramp_depth
        self._idle_outputs = device.matmul_idle_outputs

    def stream_s(self, moved_bytes: float, kernels: float = 1) -> float:
        return kernels * self._start_s + moved_bytes / self._bytes_per_s

    def matmul_s(
        self,
        shape: tuple[float, float, float],
        moved_bytes: float,
        *,
        count: float = 1,
        fp8: bool = False,
        widths: tuple[float, ...] = (),
    ) -> float:
        """`count` products of (rows, columns, depth) in one kernel."""
        return self._roofline_s(self._product_s(shape, count, fp8, widths), moved_bytes)

    def grouped_s(
        self,
        shape: tuple[float, float, float],
        moved_bytes: float,
        weight_bytes: float,
        *,
        count: float,
        fp8: bool,
        widths: tuple[float, ...],
    ) -> float:
        """The same for experts, of which each has a start of its own."""
        compute_s = self._product_s(shape, count, fp8, widths) / self._grouped_speed
        return self._roofline_s(compute_s, moved_bytes + weight_bytes) + count * self._expert_s

    def attention_s(self, rows: float, keys: float, widths: tuple[int, int], moved: float) -> float:
        """A flash forward of `rows` queries, over all heads, that each see `keys` keys."""
        width = self._attention_width(
            sum(rounded_up(size, ATTENTION_TILE_WIDTH) for size in widths)
        )
        flops = 2 * (rows + min(rows, ATTENTION_IDLE_ROWS)) * (keys + self._ramp_keys) * width
        return self._roofline_s(flops / self._attention_flops, moved)

    def _attention_width(self, width: int) -> float:
        """Of keys and values together. A score's exponential costs the same whatever it is."""
        if width > ATTENTION_FULL_WIDTH:
            return width / self._wide_head_speed
        return width + self._softmax_share * (ATTENTION_FULL_WIDTH - width)

    def _product_s(
        self, shape: tuple[float, float, float], count: float, fp8: bool, widths: tuple[float, ...]
    ) -> float:
        rows, columns, depth = shape
        outputs = count * rounded_up(rows, TILE_WIDTH) * rounded_up(columns, TILE_WIDTH)
        # A product of less than a wave gets smaller tiles or a split depth, so it idles less.
        idle = min(self._idle_outputs, 2 * outputs)
        flops = 2 * (outputs + idle) * (depth + self._ramp_depth)
        wide = [width for width in widths if width > TILE_WIDTH]  # a thinner one is padded already
        slowdowns = (by for unit, by in UNALIGNED_SLOWDOWNS if any(w % unit for w in wide))
        return flops / (self._fp8_flops if fp8 else self._matmul_flops) * next(slowdowns, 1)

    def _roofline_s(self, compute_s: float, moved_bytes: float) -> float:
        """A roofline with a rounded corner, since loads and arithmetic never overlap fully."""
        return self._start_s + math.hypot(compute_s, moved_bytes / self._bytes_per_s)
