import json
import os
import shutil
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from pipesim import nn
from pipesim.errors import InputError
from pipesim.nn.parallel.layout import numbered_layout
from tests.nn.goldens import assert_same_outcome, cases

WHOLE = {"a": np.arange(16.0).reshape(4, 4), "layer-1.b": np.arange(8.0)}
HALVES = nn.Layout((2,), ("mp",))
CUT = {"a": HALVES("mp", "None"), "layer-1.b": HALVES("mp")}


def write(folder, tensors=WHOLE, layouts=CUT):
    """A checkpoint of `tensors`, cut by `layouts`."""
    whole = folder.parent / "whole"
    (whole / "rank_0").mkdir(parents=True, exist_ok=True)
    save_file(tensors, whole / "rank_0/model.safetensors")
    nn.save_strategy(layouts, folder.parent / "target.json")
    nn.transform_checkpoints(whole, folder, "s", None, folder.parent / "target.json")
    return folder


def as_lists(tensors):
    return {name: array.tolist() for name, array in tensors.items()}


def layouts_of(entries):
    return {name: numbered_layout(*map(tuple, entry)) for name, entry in entries.items()}


@cases("checkpoint/")
def test_transformation_is_mindspores(case, tmp_path):
    given, expected = case["inputs"], case["expected"]
    sources = {}
    for stage, entries in enumerate(given["src_stages"]):
        layouts = layouts_of(entries)
        for local in range(2):
            rank = 2 * stage + local
            nn.save_strategy(layouts, tmp_path / f"stages/{rank}.json", stage=stage)
            sources[rank] = tmp_path / f"src/rank_{rank}/old.safetensors"
            sources[rank].parent.mkdir(parents=True)
            full = {name: np.array(given["full"][name]) for name in layouts}
            save_file({n: layouts[n].slice_for_rank(full[n], local) for n in full}, sources[rank])
    merged, target = tmp_path / "merged.json", given["dst"] and tmp_path / "target.json"
    nn.merge_pipeline_strategys(tmp_path / "stages", merged)
    assert list(json.loads(merged.read_text())["parameters"]) == expected["merged_keys"]
    if target:
        nn.save_strategy(layouts_of(given["dst"]), target)

    nn.transform_checkpoints(tmp_path / "src", tmp_path / "dst", "new", merged, target)
    written = {
        file.relative_to(tmp_path / "dst").with_suffix(".ckpt").as_posix(): file
        for file in sorted((tmp_path / "dst").glob("rank_*/*"))
    }
    assert {name: as_lists(load_file(file)) for name, file in written.items()} == expected["files"]
    for rank, file in enumerate(written.values()):
        needed = nn.rank_list_for_transform(rank, merged, target)
        assert needed == expected["rank_list_by_dst_rank"][rank]
        nn.transform_checkpoint_by_rank(rank, sources, tmp_path / "one", merged, target)
        assert as_lists(load_file(tmp_path / "one")) == as_lists(load_file(file))


@cases("error/ms.parallel.")
def test_errors_are_mindspores(case, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_same_outcome(case, ms=SimpleNamespace(parallel=nn))


@st.composite
def layouts(draw):
    layout = nn.Layout((draw(st.integers(1, 3)), draw(st.integers(1, 2))), ("dp", "mp"))
    maps = [("dp", "mp"), ("mp", "None"), ("None", "dp"), (("mp", "dp"), "None"), ("None", "None")]
    return layout(*draw(st.sampled_from(maps)))


@settings(max_examples=12)
@given(layouts(), layouts(), st.sampled_from([np.float64, np.float16, ml_dtypes.bfloat16]))
def test_the_listed_ranks_suffice_for_any_two_layouts(tmp_path_factory, source, target, dtype):
    root, tensor = tmp_path_factory.mktemp("cut"), np.arange(36).reshape(6, 6).astype(dtype)
    tensors = {"w": tensor, "moment1.w": -tensor, "global_step": np.array(7)}
    strategies = write(root / "a", tensors, {"w": source}) / "strategy.json", root / "b.json"
    nn.save_strategy({"w": target}, root / "b.json")
    for rank in target.rank_list:
        needed = nn.rank_list_for_transform(rank, *strategies)
        files = {r: root / f"a/rank_{r}/s{r}.safetensors" for r in needed}
        nn.transform_checkpoint_by_rank(rank, files, root / "out", *strategies)
        block, shard = target.slice_for_rank(tensor, rank), nn.load_checkpoint(root / "out")
        assert shard["w"].dtype == dtype
        assert as_lists(shard) == as_lists(tensors | {"w": block, "moment1.w": -block})


def truncate(shard):
    shard.write_bytes(shard.read_bytes()[:-8])


def flip_a_bit(shard):
    data = shard.read_bytes()
    shard.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def swap_ranks(shard):
    shutil.copy(shard.parents[1] / "rank_0/s0.safetensors", shard)


def take_from_another_save(shard):
    other = write(shard.parents[2] / "other", {name: -array for name, array in WHOLE.items()})
    shutil.copy(other / "rank_1" / shard.name, shard)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (truncate, "truncated"),
        (lambda shard: shard.write_bytes(b""), "truncated"),
        (Path.unlink, "missing"),
        (flip_a_bit, "checksum"),
        (swap_ranks, "shard of rank 0"),
        (take_from_another_save, "another checkpoint"),
    ],
)
def test_a_damaged_shard_is_named(tmp_path, damage, cause):
    folder = write(tmp_path / "saved")
    damage(folder / "rank_1/s1.safetensors")
    with pytest.raises(InputError, match=rf"rank_1.s1\.safetensors: .*{cause}"):
        nn.load_checkpoint(folder)
    with pytest.raises(InputError, match=cause):
        nn.transform_checkpoints(folder, tmp_path / "out", "x")
    assert not list(tmp_path.glob("out/*"))


def test_a_wrong_strategy_is_named(tmp_path):
    folder, wrong = write(tmp_path / "saved"), tmp_path / "wrong.json"
    nn.save_strategy(CUT | {"a": HALVES("None", "mp")}, wrong)
    with pytest.raises(InputError, match=r"s0\.safetensors: a: "):
        nn.transform_checkpoints(folder, tmp_path / "out", "x", wrong)
    nn.save_strategy({"c": HALVES("mp")}, wrong)
    with pytest.raises(InputError, match=r"wrong\.json: c: is not in the checkpoint"):
        nn.transform_checkpoints(folder, tmp_path / "out", "x", None, wrong)


def test_a_newer_strategy_is_refused(tmp_path):
    file = write(tmp_path / "saved") / "strategy.json"
    file.write_text(file.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(InputError, match=r"strategy\.json: version: 2 is newer"):
        nn.load_checkpoint(file.parent)


def test_the_users_own_strategy_is_not_overwritten(tmp_path):
    nn.save_strategy({"c": HALVES("mp")}, tmp_path / "saved/strategy.json")
    with pytest.raises(InputError, match="would be replaced"):
        write(tmp_path / "saved")


def test_a_save_cut_off_at_any_point_leaves_one_whole_checkpoint(tmp_path, monkeypatch):
    """The folder is copied before each change to the disk, as a killed process would leave it."""
    quarters = {"a": nn.Layout((4,), ("mp",))("mp", "None")}
    folder, newer = write(tmp_path / "saved", layouts=quarters), WHOLE | {"a": -WHOLE["a"]}
    (folder / "notes.txt").write_text("mine")
    numbers = count()

    def copying_first(change):
        def spy(*arguments, **options):
            shutil.copytree(folder, tmp_path / f"cut/{next(numbers):03}")
            return change(*arguments, **options)

        return spy

    with monkeypatch.context() as patch:
        for name in ("fsync", "rename", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, copying_first(getattr(os, name)))
        write(folder, newer)
    cuts = sorted((tmp_path / "cut").iterdir())
    found = [as_lists(nn.load_checkpoint(cut)) for cut in cuts]
    before = found.count(as_lists(WHOLE))
    assert 3 < before < len(found) - 3
    assert found == [as_lists(WHOLE)] * before + [as_lists(newer)] * (len(found) - before)
    for cut in cuts:
        write(cut)
        assert sorted(os.listdir(cut)) == ["notes.txt", "rank_0", "rank_1", "strategy.json"]
        assert as_lists(nn.load_checkpoint(cut)) == as_lists(WHOLE)


def test_segments_are_joined_unless_they_disagree(tmp_path):
    for name, array in WHOLE.items():
        save_file({name: array, "tied": np.ones(2)}, tmp_path / f"{name}.safetensors")
    joined = nn.load_segmented_checkpoints(tmp_path)
    assert as_lists(joined) == as_lists(WHOLE) | {"tied": [1, 1]}
    save_file({"tied": np.zeros(2)}, tmp_path / "z.safetensors")
    with pytest.raises(InputError, match=r"z\.safetensors: tied: differs from a\.safetensors"):
        nn.load_segmented_checkpoints(tmp_path)
