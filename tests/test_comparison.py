import pytest

import pipesim


@pytest.fixture(scope="module")
def comparison():
    return pipesim.simulate(
        {
            "parallel": {"pp": 4},
            "training": {"microbatches": 8},
            "costs": {"forward": 1, "backward_input": 1, "backward_weight": 1},
            "schedules": ["1f1b", {"name": "interleaved", "label": "<b>"}],
        }
    )


def test_results_are_found_by_label_and_position(comparison):
    assert comparison["<b>"] is comparison[1] is comparison.best
    assert [result.step_time_s for result in comparison] == [33, 28.5]
    assert "1f1b" in comparison and "gpipe" not in comparison and len(comparison) == 2
    with pytest.raises(KeyError, match="did you mean 1f1b"):
        comparison["1F1B"]


def test_the_frame_has_a_row_for_each_schedule(comparison):
    frame = comparison.to_frame()
    assert list(frame.label) == ["1f1b", "<b>"]
    assert list(frame.bubble_fraction) == pytest.approx([3 / 11, 3 / 19])
    assert list(frame.fill_and_drain_s) == pytest.approx([9, 4.5])


def test_it_displays_itself(comparison):
    assert repr(comparison).splitlines()[1].split() == ["1f1b", "33.00", "s", "27.3%", "4", "0"]
    assert "&lt;b&gt; is fastest" in comparison._repr_html_()
    picture = comparison.picture("timeline", "1f1b")
    assert picture._repr_png_().startswith(b"\x89PNG") and len(repr(picture)) < 40
    with pytest.raises(ValueError, match="did you mean memory"):
        comparison.picture("memroy")


def test_a_key_that_every_schedule_overrides_is_warned_of():
    def warnings(listed):
        changes = {"schedules": listed, "schedules.0.recompute": "none"}
        return str(
            pipesim.load("llama8", changes | {"training.recompute": "full"}).jobs[0].warnings
        )

    assert "training.recompute is not used" in warnings("1f1b")
    assert "not used" not in warnings("1f1b, gpipe")
