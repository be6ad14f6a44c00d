"""Compares two dumps, then lets each known cause claim the gradients that it explains."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from pipesim.diff.boundaries import explain_boundaries, stage_ratios
from pipesim.diff.factors import NO_CAUSE, explain_factor, group_by_ratio
from pipesim.diff.findings import Diagnosis, Finding, Kind
from pipesim.diff.kinds import explain_kinds
from pipesim.diff.microbatches import explain_weights, open_microbatches
from pipesim.diff.names import layer_of, stage_of
from pipesim.diff.noise import outliers, vanishing_biases
from pipesim.diff.pairing import Pairing, Tensors, pair_up
from pipesim.diff.setting import Setting, setting_of
from pipesim.diff.statistics import Agreement, agreement
from pipesim.diff.tied import explain_tied, tied_names
from pipesim.diff.tolerance import PRECISIONS, Ratio, Tolerance, coarsest, widened_from
from pipesim.spec.scenario import Scenario
from pipesim.tensor_files import open_tensors

ASSUMED_MICROBATCHES = 64  # for the tolerance, when no scenario tells


def diagnose(
    reference: Path,
    candidate: Path,
    scenario: Scenario | None = None,
    dtype: str | None = None,
    microbatches: Path | None = None,
) -> Diagnosis:
    """`dtype` is the precision that the runs computed in; by default that of the scenario."""
    with ExitStack() as files:
        expected = files.enter_context(open_tensors(reference))
        pairing = pair_up(expected, files.enter_context(open_tensors(candidate)), candidate)
        parts = None
        if microbatches:
            parts = files.enter_context(open_microbatches(microbatches, expected))
        layers = 1 + max(layer_of(name) or 0 for name in expected)
        setting = setting_of(scenario, layers) if scenario else None
        return _Case(pairing, setting, dtype or (setting.dtype if setting else None)).solve(parts)


class _Case:
    """`open` holds the gradients that differ and that no cause has claimed yet."""

    def __init__(self, pairing: Pairing, setting: Setting | None, dtype: str | None) -> None:
        self.pairing, self.setting = pairing, setting
        self.found = {name: agreement(*pair) for name, pair in pairing.pairs.items()}
        self.tolerances = _tolerances(self.found, setting, dtype)
        self.loosest = max(self.tolerances.values(), key=lambda tolerance: tolerance.relative)
        self.dtype_is_known = dtype is not None
        self.split = setting.splits[0] if setting else None
        self.tied = tied_names(pairing, setting.tied if setting else None)
        self.outliers = 0
        self.findings: list[Finding] = []
        self.ratios: dict[str, Ratio] = {}
        self.open: dict[str, Agreement] = {}
        for name, one in self.found.items():
            tolerance = self.tolerances[name]
            agrees = one.is_finite and tolerance.accepts(one)
            if not agrees:
                self.open[name] = one
            ratio = tolerance.ratio(one)
            if one.is_finite and ratio and agrees == ratio.matches(1):
                self.ratios[name] = ratio

    def solve(self, parts: list[Tensors] | None) -> Diagnosis:
        errors = [one.error for name, one in self.found.items() if name not in self.open]
        self._excuse_noise()
        self._claim_absent()
        self._claim_scaled()
        right = [name for name, one in self.found.items() if self.tolerances[name].accepts(one)]
        self._claim([explain_kinds(tuple(self.open), right, self.setting) if self.open else None])
        if parts:
            self._claim_weighted(parts)
        self._claim_tied_remainder()
        self._claim_rest(has_parts=bool(parts))
        names = (*self.found, *self.pairing.missing, *self.pairing.extra)
        split = self.split
        return Diagnosis(
            findings=tuple(self.findings),
            compared=len(names),
            precision=self.loosest.precision.name,
            tolerance=self.loosest.relative,
            largest_error=max((e for e in errors if e <= self.loosest.relative), default=None),
            outliers=self.outliers,
            stages={name: stage_of(name, split) for name in names} if split else {},
            stage_ratios=stage_ratios(self.ratios, split) if split else None,
        )

    def _claim(self, findings: Iterable[Finding | None]) -> None:
        for finding in findings:
            if finding and finding.parameters:
                self.findings.append(finding)
                for name in finding.parameters:
                    self.open.pop(name, None)

    def _claim_as(self, kind: Kind, names: Iterable[str], cause: str) -> None:
        self._claim([Finding(tuple(names), None, kind, cause)])

    def _excuse_noise(self) -> None:
        suspects = {
            n: one for n, one in self.open.items() if one.is_finite and n not in self.ratios
        }
        for name in vanishing_biases(suspects, self.found, self.ratios, self.loosest):
            del self.open[name], suspects[name]
        for name, ratio in outliers(suspects, len(self.found), self.ratios, self.loosest).items():
            self.ratios[name] = ratio
            if ratio.matches(1):
                del self.open[name]
                self.outliers += 1

    def _claim_absent(self) -> None:
        for side in ("reference", "candidate"):
            counts = {name: getattr(one, side).not_finite for name, one in self.open.items()}
            cause = f"not finite: the {side} has {sum(counts.values()):,} NaN or infinite values"
            self._claim_as("not_finite", (name for name in counts if counts[name]), cause)
        self._claim_as("missing", self.pairing.missing, "missing from the candidate")
        self._claim_as("missing", self.pairing.extra, "missing from the reference")
        zero = tuple(name for name, one in self.open.items() if not one.candidate.peak)
        cause = "missing: all zero, so never computed, cleared or underflowed"
        self._claim([Finding(zero, 0.0, "missing", cause)])

    def _claim_scaled(self) -> None:
        untied = {name: ratio for name, ratio in self.ratios.items() if name not in self.tied}
        by_stage, split = explain_boundaries(untied, self.setting)
        if by_stage:
            self.split, self.ratios = split, untied
            self._claim(by_stage)
        elif len(groups := group_by_ratio(untied)) == 1 and self._tied_can_be_judged():
            copies = {name: self.found[name] for name in self.tied}
            self._claim([explain_tied(self.pairing, copies, groups[0].ratio, self.loosest)])
        scaled = {name: ratio for name, ratio in self.ratios.items() if name in self.open}
        # No factor shows in a gradient of zero, such as that of LoRA's first matrix at the start.
        telling = sum(bool(one.reference.peak) for one in self.found.values())
        for group in group_by_ratio(scaled):
            self._claim([explain_factor(group, self.setting, len(group.names) == telling)])

    def _tied_can_be_judged(self) -> bool:
        """One copy alone is suspect only if nothing else is wrong."""
        claimed = {name for finding in self.findings for name in finding.parameters}
        if claimed & {*self.tied} or not self.open.keys() & self.tied:
            return False
        others_fit = all(name in self.ratios or name in self.tied for name in self.open)
        return len(self.tied) > 1 or (others_fit and not claimed)

    def _claim_weighted(self, parts: list[Tensors]) -> None:
        norms = {name: one.reference.norm for name, one in self.open.items() if one.reference.norm}
        stages: dict[object, list[str]] = {}
        for name in norms:
            place = stage_of(name, self.split) if self.split else layer_of(name)
            stages.setdefault("tied" if name in self.tied else place, []).append(name)
        tolerance = self.loosest.relative
        self._claim(explain_weights(self.pairing, stages.values(), parts, norms, tolerance))

    def _claim_tied_remainder(self) -> None:
        """A fault at either end of the model spoils one of the two parts of a tied weight."""
        layers = [layer for name in self.found if (layer := layer_of(name)) is not None]
        ends = {min(layers), max(layers)} if layers else set()
        for finding in self.findings:
            if ends & set(map(layer_of, finding.parameters)):
                cause = f"a part of this tied weight comes from where {finding.cause}"
                if finding.kind in ("missing", "not_finite", "unknown"):
                    cause = "a part of this tied weight comes from layers that are wrong too"
                self._claim_as(finding.kind, [n for n in self.tied if n in self.open], cause)
                return

    def _claim_rest(self, has_parts: bool) -> None:
        if not self.open:
            return
        errors = [one.error for one in self.open.values() if one.reference.peak]
        size = f"errors of up to {max(errors):.2g}" if errors else "the reference is all zero"
        # Rounding reaches nearly every gradient, which a local mistake does not.
        is_widespread = 2 * len(self.open) > len(self.found)
        coarser = [p for p in PRECISIONS.values() if p.bits < self.loosest.precision.bits]
        for precision in coarser[::-1] if is_widespread and not self.dtype_is_known else []:
            if all(map(self.loosest._replace(precision=precision).accepts, self.open.values())):
                cause = f"mere rounding, if a run computed in {precision.name} ({size}); "
                cause += f"if so, give --dtype {precision.name} or --scenario"
                self._claim_as("rounding", self.open, cause)
                return
        cause = f"{NO_CAUSE}: the values differ, and not by one factor ({size})"
        if is_widespread and not has_parts:
            cause += "; --microbatches tests for lost or wrongly weighted parts of the batch"
        self._claim_as("unknown", self.open, cause)


def _tolerances(
    found: dict[str, Agreement], setting: Setting | None, dtype: str | None
) -> dict[str, Tolerance]:
    """The coarsest format that a gradient is stored in, was widened from or was computed in."""
    origins = (
        widened_from(one.reference for one in found.values()),
        widened_from(one.candidate for one in found.values()),
    )
    count = setting.microbatches if setting else ASSUMED_MICROBATCHES
    scatter = median([one.scatter for one in found.values() if one.ratio] or [0.0])
    return {
        name: Tolerance(
            coarsest(one.reference.dtype, one.candidate.dtype, dtype, *origins), count, scatter
        )
        for name, one in found.items()
    }
