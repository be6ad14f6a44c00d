"""Train a character-level language model in float16 on pp 2 × dp 2, beside one float32 device.

At one step an infinity is put into a gradient that a single device receives. All four devices must
skip that step, halve the loss scale, and stay on the single device's curve.

    python scenarios/train_small_lm.py
"""

import math
from typing import NamedTuple

import numpy as np

from pipesim import nn

# Internal, and here only to inject the fault. A training loop needs nothing but `nn`.
from pipesim.runtime.devices import Device
from pipesim.runtime.messages.transport import InProcessTransport

STEPS, FAULTY_STEP = 50, 20
ROWS, TOKENS = 8, 32
ALPHABET = " .abcdefghijklmnopqrstuvwxyz"
WORDS = (
    ("rank one", "the head", "each stage", "a replica"),
    ("sends", "holds", "awaits", "drops"),
    ("a gradient.", "its weights.", "the loss."),
)
MODEL = {"layers": 2, "hidden": 32, "heads": 4, "vocab": len(ALPHABET), "gated_mlp": True}


class Record(NamedTuple):
    loss: float
    single_device_loss: float
    overflow: bool
    scale: float


class FaultyLink(InProcessTransport):
    """While `faulty`, the gradients that reach rank 0 of replica 1 hold an infinity."""

    faulty = False

    def receive(self, source, target, tag):
        array = super().receive(source, target, tag)
        if self.faulty and tag.purpose == "gradient" and target == Device(rank=0, replica=1):
            array.flat[0] = np.inf
        return array


def batch(random):
    """One sentence a row. Their lengths differ, and padding has the label -100."""
    ids = np.full((ROWS, TOKENS + 1), -100)
    for row in ids:
        sentence = " ".join(random.choice(words) for words in WORDS)
        row[: len(sentence)] = [ALPHABET.index(letter) for letter in sentence]
    return ids[:, :-1].clip(0), ids[:, 1:]


def with_loss(net):
    return nn.WithLossCell(net, nn.CrossEntropyLoss(reduction="token_mean"))


def adam(net):
    return nn.Adam(net.trainable_params(), learning_rate=5e-3)


def train():
    net, link = nn.Transformer(MODEL).place([1, 1]).to_float("fp16"), FaultyLink()
    scaler = nn.DynamicLossScaleUpdateCell(1024.0, scale_factor=2, scale_window=12)
    piped = nn.PipelineCell(with_loss(net), micro_size=2)
    step = nn.TrainOneStepWithLossScaleCell(piped, adam(net), scaler, clip_norm=1.0, transport=link)
    alone = nn.Transformer(MODEL)
    single_step = nn.TrainOneStepCell(with_loss(alone), adam(alone), clip_norm=1.0)

    random = np.random.default_rng(0)
    for number in range(1, STEPS + 1):
        tokens, labels = batch(random)
        link.faulty = number == FAULTY_STEP
        nn.set_auto_parallel_context(device_num=4, pipeline_stages=2)
        loss, overflow, scale = step(tokens, labels)
        nn.reset_auto_parallel_context()
        single_loss = (single_step.evaluate if link.faulty else single_step)(tokens, labels)
        yield Record(float(loss), float(single_loss), overflow, float(scale))


def main():
    records = list(train())
    print("step    loss  perplexity  one device  next scale")
    for number, (loss, single_loss, overflow, scale) in enumerate(records, 1):
        if number == 1 or number % 5 == 0 or overflow:
            figures = f"{loss:7.4f} {math.exp(loss):11.2f} {single_loss:11.4f} {scale:11.0f}"
            print(f"{number:4} {figures}" + "  overflow: step skipped" * overflow)
    gap = max(abs(record.loss / record.single_device_loss - 1) for record in records)
    print(f"largest relative gap to the single device's loss: {gap:.1e}")


if __name__ == "__main__":
    main()
