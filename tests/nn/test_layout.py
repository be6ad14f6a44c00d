import json
import math

import numpy as np

from pipesim.nn.parallel.layout import Layout, numbered_layout
from tests.nn.goldens import GOLDENS, assert_same_outcome, cases


@cases("layout/")
def test_slices_are_mindspores(case):
    given, expected = case["inputs"], case["expected"]
    aliases = [name if isinstance(name, str) else tuple(name) for name in given["tensor_map"]]
    layout = Layout(tuple(given["device_matrix"]), tuple(given["alias_name"]))(*aliases)
    assert json.loads(json.dumps(layout.to_dict())) == expected["to_dict"]
    assert list(layout.shards_per_axis) == expected["shards_per_axis"]
    tensor = np.arange(math.prod(given["shape"])).reshape(given["shape"])
    for rank, block in enumerate(expected.get("slices_by_rank", [])):
        assert layout.slice_for_rank(tensor, rank).tolist() == block


@cases("error/Layout(", "error/slice_for_rank(")
def test_errors_are_mindspores(case):
    def slice_for_rank(tensor, device_matrix, tensor_map, rank_id):
        return numbered_layout(device_matrix, tensor_map).slice_for_rank(tensor, rank_id)

    x = np.array(GOLDENS["fixtures"]["x"])
    assert_same_outcome(case, Layout=Layout, slice_for_rank=slice_for_rank, x=x)


def test_the_first_of_several_aliases_cuts_most_coarsely():
    layout = Layout((2, 2), ("dp", "mp"), [4, 5, 6, 7])(("mp", "dp"))
    assert [layout.slice_for_rank(np.arange(4), r).item() for r in range(4, 8)] == [0, 2, 1, 3]
