"""Puts a pretrained model and real text in the place of a schedule's twin."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np

from pipesim.errors import InputError
from pipesim.files import read_text
from pipesim.schedule.actions import Ints
from pipesim.sim.result import Result
from pipesim.spec.job import Workload, even_split
from pipesim.spec.workload import divisors
from pipesim.verification.coverage import executed
from pipesim.verification.pretrained.checkpoint import Checkpoint, open_checkpoint
from pipesim.verification.twin import PADDING, Twin, twin_of

SEQ_LEN = 16
MAX_MICROBATCHES = 4  # each costs a pass over all the weights
_COPIES = 12  # of the weights: two replicas with gradients, and the references to compare with
_MAX_TEXT_BYTES, _CHARACTERS_USED = 2**26, 2**18
SAMPLE_TEXT = """\
A large model does not fit on one device, so its layers are divided into stages. The first stage
reads the text and hands its result to the second, and so on to the last, which says how wrong the
prediction was. That error then travels back the same way. While one stage works the others would
have to wait, and so the batch is cut into small parts that follow each other through the line, like
cars through a factory. However the parts are ordered, their gradients must add up to the same sum.
When they do not, the loss may look normal for days, and the model slowly learns the wrong thing.
"""


class RealTwins:
    """Makes each result's twin from the same checkpoint."""

    def __init__(self, weights: str, text: Path | None = None, *, full: bool = False) -> None:
        words = read_text(text, _MAX_TEXT_BYTES)[:_CHARACTERS_USED] if text else SAMPLE_TEXT
        self.checkpoint, self._full = open_checkpoint(weights, _COPIES), full
        try:
            self._ids, data = _tokenize(self.checkpoint, words), "real text"
        except InputError as error:
            if text:
                raise
            self._ids = np.random.default_rng(0).integers(self.checkpoint.model.vocab, size=4096)
            data = f"random tokens ({error.problem.partition(';')[0]})"
        if len(self._ids) <= SEQ_LEN:
            problem = f"has {len(self._ids)} tokens; give at least {SEQ_LEN + 1}"
            raise InputError(problem, file=text or self.checkpoint.folder)
        self.subject = f"the weights of {self.checkpoint.model.name}, with {data}"

    def __call__(self, result: Result) -> Twin:
        model = self.checkpoint.model
        seq_len = min(SEQ_LEN, model.learned_positions or SEQ_LEN)
        twin = twin_of(
            result,
            seq_len=seq_len,
            dtype=np.float32,
            full=self._full,
            max_microbatches=MAX_MICROBATCHES,
        )
        work = self._work(twin.work, result.workload)
        rows = np.resize(
            self._ids, (len(twin.tokens), twin.work.seq_len + 1)
        )  # a short text repeats
        labels = np.where(twin.labels == PADDING, PADDING, rows[:, 1:])
        lost = (f"tp ({model.name} has one key-value head)",) * (work.tp < twin.work.tp)
        lost += tuple(
            name
            for name in executed(twin.work, twin.schedule, 0)
            if name not in executed(work, twin.schedule, 0) and name[:2] != "tp"
        )
        return replace(
            twin,
            work=work,
            tokens=rows[:, :-1],
            labels=labels,
            options={**self.checkpoint.options, "pieces": twin.options["pieces"]},
            not_executed=twin.not_executed + lost,
        )

    def _work(self, small: Workload, given: Workload | None) -> Workload:
        """The scenario's own split if it is for as many layers, and otherwise an even one."""
        model, stages = self.checkpoint.model, len(small.layers_per_stage)
        layers, recompute = even_split(model.layers, stages), small.recompute
        if given and given.model.layers == model.layers and len(given.layers_per_stage) == stages:
            layers, recompute = given.layers_per_stage, given.recompute
        elif isinstance(recompute, tuple):
            recompute = tuple(map(min, recompute, layers))
        tp = next((size for size in divisors(model.kv_heads) if size >= small.tp), 1)
        return replace(
            small,
            model=model,
            layers_per_stage=layers,
            recompute=recompute,
            tp=tp,
            # The tokens were counted for two devices.
            sequence_parallel=small.sequence_parallel and tp <= small.tp,
            bucket_mib=None,
            ep=1,
            etp=None,
            cp_kind="ring",
            frozen_layers=min(small.frozen_layers, model.layers - 1),
        )


def _tokenize(checkpoint: Checkpoint, text: str) -> Ints:
    file = checkpoint.folder / "tokenizer.json"
    if not file.exists():
        raise InputError("there is no tokenizer.json; add it to the folder", file=file)
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise InputError('tokenizers is not installed; pip install ".[hub]"') from None
    description = read_text(file, _MAX_TEXT_BYTES)
    try:
        tokenizer = Tokenizer.from_str(description)
        tokenizer.no_truncation()
        ids = np.array(tokenizer.encode(text).ids, np.int64)
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"tokenizer.json is damaged; replace it ({error})", file=file) from None
    if ids.max(initial=0) >= checkpoint.model.vocab:
        raise InputError(
            "tokenizer.json is for a larger vocabulary; use the model's own", file=file
        )
    return ids
