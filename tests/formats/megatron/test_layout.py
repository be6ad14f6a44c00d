from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipesim.formats.megatron.arguments import Arguments
from pipesim.formats.megatron.layout import format_layout, parse_layout, read_chunks, read_split


@st.composite
def splits(draw):
    ranks, chunks = draw(st.integers(1, 8)), draw(st.integers(1, 4))
    count = st.sampled_from([0, 1, 2, 2, 2, 2, 5, 12])
    return ranks, tuple(draw(st.lists(count, min_size=ranks * chunks, max_size=ranks * chunks)))


@given(splits())
def test_a_layout_reads_back(split):
    assert parse_layout(format_layout(split[1])) == split[1]


@pytest.fixture(scope="module")
def core():
    return pytest.importorskip("megatron.core.transformer.transformer_block")


@given(split=splits())
def test_megatron_core_accepts_an_exported_layout(core, split):
    from megatron.core.transformer.pipeline_parallel_layer_layout import PipelineParallelLayerLayout

    ranks, counts = split
    layout = PipelineParallelLayerLayout(format_layout(counts), ranks)
    layout.validate_layer_layout(sum(counts), None)
    placed = [layout.layout[stage % ranks][stage // ranks] for stage in range(len(counts))]
    assert tuple(sum(kind.name == "decoder" for kind in stage) for stage in placed) == counts


@settings(max_examples=200)
@given(
    ranks=st.integers(3, 4),
    chunks=st.integers(1, 2),
    middle=st.integers(1, 4),
    ends=st.tuples(*[st.none() | st.integers(1, 3)] * 2),
    accounted=st.tuples(st.booleans(), st.booleans()),
)
def test_megatron_core_builds_the_split_that_is_read(core, ranks, chunks, middle, ends, accounted):
    first, last = (end and end * chunks for end in ends)
    accounted = (False, False) if any(ends) else accounted
    layers = chunks * (middle * (ranks - 2) + sum(end or middle for end in ends)) - sum(accounted)
    given = {
        "decoder_first_pipeline_num_layers": first,
        "decoder_last_pipeline_num_layers": last,
        "num_virtual_stages_per_pipeline_rank": chunks,
        "account_for_embedding_in_pipeline_split": accounted[0],
        "account_for_loss_in_pipeline_split": accounted[1],
    }
    config = SimpleNamespace(
        **given,
        num_layers=layers,
        pipeline_model_parallel_layout=None,
        pipeline_model_parallel_size=ranks,
        virtual_pipeline_model_parallel_size=chunks,
        num_layers_in_first_pipeline_stage=first,
        num_layers_in_last_pipeline_stage=last,
    )
    built = [
        core.get_num_layers_to_build(config, chunk, rank)
        for chunk in range(chunks)
        for rank in range(ranks)
    ]
    arguments = Arguments({name: [str(value)] for name, value in given.items()})
    assert (
        list(read_split(arguments, layers, ranks, read_chunks(arguments, layers, ranks))) == built
    )
