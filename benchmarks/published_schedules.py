"""Published A100 runs of Seq1F1B, vocabulary parallelism and V-Half, against their predictions.

No constant was fitted to these runs. Sources: arXiv:2406.03488, Tables 2, 3 and 6;
sail-sg/VocabularyParallelism, artifact/exp_one_host.csv; arXiv:2411.05288, Table 6.
"""

import pipesim
from pipesim.units import MIB

# Thousands of tokens a second with 4 balanced pieces, by model, micro-batches and chunks.
LENGTHS = {"2.7B": (16384, 24576, 32768), "7B": (32768, 65536, 131072)}
SEQ1F1B = {
    ("2.7B", 16, 1): (37.3, 32.6, 28.8),
    ("2.7B", 16, 2): (38.0, 33.3, 29.5),
    ("2.7B", 32, 1): (38.9, 34.2, 30.1),
    ("2.7B", 32, 2): (38.9, 34.3, 30.3),
    ("7B", 8, 1): (53.5, 43.3, 30.4),
    ("7B", 8, 2): (47.2, 40.9, 30.0),
    ("7B", 16, 1): (55.8, 45.0, 31.6),
    ("7B", 16, 2): (46.2, 41.0, 30.4),
}
BALANCED_OVER_EQUAL = 1.28
VOCAB_2 = {32000: (10.92, 22983), 256000: (12.72, 26346)}  # seconds and MiB
V_HALF_MFU, V_HALF_GB = 0.500, 21.2


def predict(hidden, heads, vocab, tied, parallel, training, entry):
    model = {"layers": 32, "hidden": hidden, "heads": heads, "ffn_hidden": 4 * hidden}
    scenario = {
        "model": model | {"vocab": vocab, "gated_mlp": False, "tied_embeddings": tied},
        "cluster": {"accelerator": "a100-80g", "devices": parallel["pp"] * parallel.get("tp", 1)},
        "parallel": parallel,
        "training": {"framework": "megatron-2022", "flash_attention": True} | training,
        "schedules": [entry],
    }
    return pipesim.simulate(scenario).results[0]


def seq1f1b(model, microbatches, chunks, length, pieces="balanced"):
    hidden, parallel = {
        "2.7B": (2560, {"pp": 8}),
        "7B": (4096, {"pp": 4, "tp": 8, "sequence_parallel": True, "tp_overlap": False}),
    }[model]
    entry = {"name": "seq1f1b", "splits": 4, "chunks": chunks, "pieces": pieces}
    training = {"seq_len": length, "global_batch": microbatches}
    return predict(hidden, 32, 50304, True, parallel | {"zero": 0}, training, entry)


def rows():
    """Titles, each with the published and the predicted figure."""
    for (model, microbatches, chunks), rates in SEQ1F1B.items():
        for length, rate in zip(LENGTHS[model], rates, strict=True):
            title = f"seq1f1b {model}, m {microbatches}, v {chunks}, {length // 1024}k: s"
            step_s = seq1f1b(model, microbatches, chunks, length).step_time_s
            yield title, microbatches * length / rate / 1000, step_s
    equal, balanced = (seq1f1b("2.7B", 16, 1, 32768, cut) for cut in ("equal", "balanced"))
    gain = equal.step_time_s / balanced.step_time_s - 1
    yield "gain of balanced pieces", BALANCED_OVER_EQUAL - 1, gain

    training = {"seq_len": 4096, "global_batch": 128, "dtype": "fp16"}
    for vocab, (step_s, peak_mib) in VOCAB_2.items():
        result = predict(
            3072, 24, vocab, False, {"pp": 8, "vocab_parallel": True}, training, "1f1b"
        )
        yield f"vocab_parallel {vocab}: s", step_s, result.step_time_s
        yield f"vocab_parallel {vocab}: MiB", peak_mib, peak_bytes(result) / MIB
    result = predict(4096, 32, 32000, False, {"pp": 16}, training, "v-half")
    # Taken to be Megatron's MFU, which also counts the half of attention that the mask hides.
    flops = 128 * 4096 * (72 * 32 * 4096**2 * (1 + 1 / 6) + 6 * 4096 * 32000)
    yield "v-half: s", flops / (V_HALF_MFU * 16 * 312e12), result.step_time_s
    yield "v-half: GiB", V_HALF_GB, peak_bytes(result) / 2**30


def peak_bytes(result):
    return max(rank.peak_bytes for rank in result.memory)


if __name__ == "__main__":
    print(f"{'':<36}{'published':>10}{'predicted':>10}{'error':>8}")
    for title, published, predicted in rows():
        print(f"{title:<36}{published:>10.5g}{predicted:>10.5g}{predicted / published - 1:>+8.1%}")
