import pickle
import random
import tracemalloc
import zipfile

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from pipesim.diff.diagnose import diagnose
from pipesim.diff.statistics import PIECE, agreement
from pipesim.errors import InputError
from pipesim.tensor_files import open_tensors

WRITERS = {
    "plain.npz": lambda path, tensors: np.savez(path, **tensors),
    "packed.npz": lambda path, tensors: np.savez_compressed(path, **tensors),
    "dump.safetensors": lambda path, tensors: save_file(tensors, path),
}


@pytest.mark.parametrize("file", WRITERS)
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32, np.float64])
def test_values_read_back_as_written(tmp_path, file, dtype):
    shapes = {"matrix": (3, 5), "scalar": (), "empty": (0, 4)}
    written = {n: np.arange(np.prod(s)).reshape(s).astype(dtype) for n, s in shapes.items()}
    WRITERS[file](tmp_path / file, written)
    with open_tensors(tmp_path / file) as tensors:
        for name, values in written.items():
            np.testing.assert_array_equal(tensors[name].read(), values, strict=True)
    assert diagnose(tmp_path / file, tmp_path / file).equal


def test_memory_order_byte_order_and_wrapper_prefixes_make_no_difference(diff, gradients):
    candidate = {
        f"module._orig_mod.{name}": np.asfortranarray(gradient.astype(">f4"))
        for name, gradient in gradients().items()
    }
    assert diff(gradients(), candidate).json["summary"] == "all 19 gradients are equal"


def test_a_folder_of_per_rank_files_is_one_dump(cli, tmp_path, gradients):
    items = list(gradients().items())
    (tmp_path / "ranks").mkdir()
    np.savez("whole.npz", **dict(items))
    np.savez("ranks/0.npz", **dict(items[:9]))
    save_file(dict(items[9:]), "ranks/1.SAFETENSORS")
    assert cli("diff", "whole.npz", "ranks").code == 0
    np.savez("ranks/2.npz", **dict(items[1:2]))
    outcome = cli("diff", "whole.npz", "ranks")
    assert outcome.code == 2
    assert "layers.0.input_layernorm.weight: is also in 0.npz" in outcome.err


def test_other_names_and_shapes_get_a_clear_message(diff, gradients):
    renamed = {name.replace("up_proj", "w1"): value for name, value in gradients().items()}
    head = gradients()["lm_head.weight"]
    for candidate, words in [
        (renamed, "only the candidate has model.layers.0.mlp.w1.weight"),
        (gradients() | {"lm_head.weight": head.T}, "[16, 128], but [128, 16] in the reference; tr"),
        (gradients() | {"lm_head.weight": head[:64]}, "one of 2 shards"),
        (gradients() | {"lm_head.weight": head.astype(np.uint16)}, "bfloat16's bits"),
        (gradients() | {"lm_head.weight": head.astype(str)}, "save it as float32"),
        ({}, "holds no tensors"),
    ]:
        outcome = diff(gradients(), candidate)
        assert (outcome.code, outcome.out) == (2, "")
        assert "candidate.npz" in outcome.err
        assert words in outcome.err


class Trap:
    def __reduce__(self):
        return open, ("sprung", "w")


def test_pickles_are_refused_unopened(cli, tmp_path):
    np.savez("objects.npz", weight=np.array([Trap()]))
    (tmp_path / "old.pt").write_bytes(pickle.dumps(Trap()))
    with zipfile.ZipFile("new.pt", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(Trap()))
    for file in ("objects.npz", "old.pt", "new.pt"):
        outcome = cli("diff", file, file)
        assert (outcome.code, "is a pickle" in outcome.err) == (2, True)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("file", WRITERS)
def test_truncated_and_damaged_files_end_in_a_clean_error(tmp_path, file):
    whole, damaged = tmp_path / file, tmp_path / "damaged"
    WRITERS[file](whole, {"a": np.arange(12.0).reshape(3, 4), "b": np.ones(3, np.float32)})
    data, chance = whole.read_bytes(), random.Random(0)
    for length in range(0, len(data), 7):
        damaged.write_bytes(data[:length])
        with pytest.raises(InputError, match="damaged: is truncated"):
            diagnose(whole, damaged)
    for _ in range(150):
        changed = bytearray(data)
        changed[chance.randrange(len(data))] = chance.randrange(256)
        damaged.write_bytes(changed)
        try:
            assert diagnose(whole, damaged).compared == 2
        except InputError as error:
            assert error.file == damaged


@pytest.mark.parametrize("file", ["plain.npz", "dump.safetensors"])
def test_a_large_tensor_is_compared_in_pieces_with_the_result_of_one_piece(tmp_path, file):
    expected, noise = np.random.default_rng(0).normal(size=(2, 40 * PIECE + 3))
    actual = expected * np.linspace(3, 3 + 1e-9, len(expected)) + 1e-10 * noise
    WRITERS[file](tmp_path / file, {"expected": expected, "actual": actual})
    with open_tensors(tmp_path / file) as tensors:
        tracemalloc.start()
        found = agreement(tensors["expected"], tensors["actual"])
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    ratio = actual @ expected / (expected @ expected)
    assert found.ratio == pytest.approx(ratio, rel=1e-13)
    assert found.leftover == pytest.approx(np.linalg.norm(actual - ratio * expected), rel=1e-4)
    assert found.largest_difference == np.abs(actual - expected).max()
    assert peak_bytes < expected.nbytes / 3
