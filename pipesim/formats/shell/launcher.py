"""How many devices a launch gets, from its launcher's options or its `#SBATCH` lines."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence

from pipesim.formats.imported import Undecided
from pipesim.formats.shell import unknown

_NODES = ("--nnodes", "--num-nodes")
_PER_NODE = ("--nproc-per-node", "--num-gpus", "--local-worker-num")
_IN_ALL = ("-np", "--worker-num")  # of mpirun and msrun
_SLURM_OPTIONS = {
    "SLURM_NNODES": r"(?:--nodes[= ]|-N) *",
    "SLURM_NTASKS": r"(?:--ntasks[= ]|-n) *",
    "SLURM_NTASKS_PER_NODE": r"--(?:n?tasks-per-node)[= ] *",
    "SLURM_GPUS_ON_NODE": r"(?:--gpus-per-node[= ] *|--gres[= ] *gpu:)(?:[a-zA-Z][\w.-]*:)?",
    "SLURM_GPUS": r"(?:--gpus[= ]|-G) *(?:[a-zA-Z][\w.-]*:)?",
}
_SYNONYMS = {
    "SLURM_JOB_NUM_NODES": "SLURM_NNODES",
    "SLURM_NPROCS": "SLURM_NTASKS",
    "SLURM_GPUS_PER_NODE": "SLURM_GPUS_ON_NODE",
}


def slurm_environment(script: str) -> dict[str, str]:
    """The variables that Slurm sets from the script's `#SBATCH` lines."""
    return _slurm_sizes(" ".join(re.findall(r"(?mi)^#SBATCH\b([^#\n]{0,500})", script)))


def _slurm_sizes(options: str) -> dict[str, str]:
    sizes = {}
    for name, option in _SLURM_OPTIONS.items():
        if found := re.findall(rf"\s{option}([0-9]{{1,7}})(?!\S)", options):
            sizes[name] = found[-1]
    return sizes | {name: sizes[same] for name, same in _SYNONYMS.items() if same in sizes}


class Launcher:
    """Each size raises Undecided if the script leaves it open."""

    def __init__(self, words: Sequence[str], slurm: Mapping[str, str]) -> None:
        self._words = [part for word in words for part in word.split("=", 1)]
        self._slurm = dict(slurm)
        if self._words and os.path.basename(self._words[0]) == "srun":
            self._slurm |= _slurm_sizes(" " + " ".join(words))

    def devices(self) -> int:
        if tasks := self._option(*_IN_ALL):
            return tasks
        if per_node := self._option(*_PER_NODE):
            if not (nodes := self._option(*_NODES)) and "--hostfile" in self._words:
                raise Undecided("the nodes are those of its --hostfile")
            return per_node * (nodes or 1)
        nodes = self._option(*_NODES) or self._from_slurm("NNODES")
        if nodes and (per_node := self._from_slurm("GPUS_ON_NODE", "NTASKS_PER_NODE")):
            return nodes * per_node
        if total := self._from_slurm("GPUS", "NTASKS"):
            return total
        raise Undecided("neither a launcher's options nor #SBATCH lines give the count")

    def devices_per_node(self) -> int:
        count = self._option(*_PER_NODE) or self._from_slurm("GPUS_ON_NODE", "NTASKS_PER_NODE")
        if not count:
            raise Undecided
        return count

    def _from_slurm(self, *names: str) -> int:
        for name in (f"SLURM_{name}" for name in names):
            if value := self._slurm.get(name):  # which the script may have exported itself
                return _count(name, value)
        return 0

    def _option(self, *names: str) -> int:
        for word, value in zip(self._words, self._words[1:], strict=False):
            if unknown.plain(word).replace("_", "-") in names:
                return _count(word, value)
        return 0


def _count(word: str, value: str) -> int:
    name = unknown.plain(word)
    if not unknown.is_known(word + value):
        raise Undecided(f"{name} depends on {unknown.describe(unknown.causes(word, value))}")
    if not re.fullmatch(r"[1-9][0-9]{0,6}", value):
        raise Undecided(f"{name} is {value[:20]}, which is not a count")
    return int(value)
