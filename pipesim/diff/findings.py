"""The outcome of comparing two dumps."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

FORMAT_VERSION = 1

Kind = Literal[
    "microbatches_summed",
    "microbatches_divided_twice",
    "microbatch_count",
    "microbatch_weights",
    "dp_division_missing",
    "dp_division_extra",
    "group_factor",
    "expert_factor",
    "partial_sum",
    "balancing_loss",
    "token_count",
    "loss_scale",
    "stage_boundary",
    "tied",
    "missing",
    "not_finite",
    "rounding",
    "unknown",
]


@dataclass(frozen=True)
class Finding:
    """Parameters that are wrong in the same way. `ratio` is candidate / reference."""

    parameters: tuple[str, ...]
    ratio: float | None
    kind: Kind
    cause: str
    microbatch_weights: tuple[float, ...] | None = None  # 1 where a micro-batch counts as it should


@dataclass(frozen=True)
class Diagnosis:
    findings: tuple[Finding, ...]
    compared: int
    precision: str  # the coarsest among the gradients, and its tolerance
    tolerance: float
    largest_error: float | None  # among the gradients that agree
    outliers: int = 0  # gradients past the tolerance, but few and in a dump that is noisy
    stages: dict[str, int | None] = field(default_factory=dict)  # by name, given a scenario
    stage_ratios: tuple[float | None, ...] | None = None

    @property
    def equal(self) -> bool:
        return not self.findings

    @property
    def summary(self) -> str:
        if wrong := {name for finding in self.findings for name in finding.parameters}:
            verb = "differs" if len(wrong) == 1 else "differ"
            return f"{len(wrong):,} of {self.compared:,} gradients {verb}"
        subject = f"all {self.compared:,} gradients are" if self.compared > 1 else "the gradient is"
        if not self.largest_error:
            return f"{subject} equal"
        return (
            f"{subject} equal but for rounding: the largest error is "
            f"{self.largest_error:.2g}, and {self.precision} allows {self.tolerance:.2g}"
        ) + f" ({self.outliers} noisier ones aside)" * bool(self.outliers)

    def stages_of(self, finding: Finding) -> list[int]:
        stages = {self.stages.get(name) for name in finding.parameters}
        return sorted(stage for stage in stages if stage is not None)

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "equal": self.equal,
            "summary": self.summary,
            "compared": self.compared,
            "precision": self.precision,
            "tolerance": self.tolerance,
            "stage_ratios": self.stage_ratios and list(self.stage_ratios),
            "findings": [self._finding_dict(finding) for finding in self.findings],
        }

    def _finding_dict(self, finding: Finding) -> dict[str, Any]:
        weights = finding.microbatch_weights
        return {
            "parameters": list(finding.parameters),
            "ratio": finding.ratio,
            "cause": finding.cause,
            "kind": finding.kind,
            "stages": self.stages_of(finding) if self.stages else None,
            "microbatch_weights": weights and list(weights),
        }
