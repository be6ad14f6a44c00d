import re

import pytest

from pipesim import ScenarioError
from pipesim.graph.lower import lower
from pipesim.schedule.actions import Action, Exchange, Message, Pass, Schedule
from pipesim.schedule.check import ActionError


def schedule(*rows):
    def action(cell):
        stage, letter, microbatch = re.fullmatch(r"(\d+)(\D)(\d+)", cell).groups()
        return Action(Pass("FBIW".index(letter)), int(stage), int(microbatch))

    return Schedule.of([action(cell) for cell in row.split()] for row in rows)


@pytest.mark.parametrize(
    ("rows", "words", "place"),
    [
        (["0F0 0F0 0B0", "1F0 1B0"], "0F0 is repeated", (0, 1)),
        (["0F0 0B0", "1F0"], "1B0 is missing", (1, None)),
        (["0F0 0I0", "1F0 1B0"], "0W0 is missing", (0, None)),
        (["0F0 0B0", "1B0 1F0"], "1B0 comes before 1F0", (1, 0)),
        (["0F0 0W0 0I0", "1F0 1B0"], "0W0 comes before 0I0", (0, 1)),
        (["0F0 0B0 0W0", "1F0 1B0"], "0W0 repeats part of a whole backward", (0, 2)),
        (["0F0 0I0", "1F0 1B0 0W0"], "0W0 is not with its stage's other actions", (1, 2)),
        (["0F0 0B0", ""], "rank 1 has no actions", (1, None)),
    ],
)
def test_a_wrong_action_is_named_with_its_place(rows, words, place):
    with pytest.raises(ActionError, match=words) as caught:
        lower(schedule(*rows))
    assert (caught.value.rank, caught.value.position) == place


def test_a_deadlock_lists_the_cycle():
    with pytest.raises(ScenarioError, match="deadlock") as caught:
        lower(schedule("0F0 0B0 0F1 0B1", "1F0 1F1 1B0 1B1"))
    assert "rank 0 cannot start 0B0 before 1B0" in str(caught.value)
    assert "rank 1 cannot start 1F1 before 0F1" in str(caught.value)


def test_blocking_sends_can_deadlock_a_sound_order():
    sound = schedule("0F0 0F1 0B0 0B1", "1F0 1B0 1F1 1B1")
    f0, f1 = (Message(Pass.FORWARD, 0, microbatch) for microbatch in range(2))
    b0, b1 = (Message(Pass.BACKWARD, 1, microbatch) for microbatch in range(2))
    exchanges = (
        (Exchange(1, (f0,)), Exchange(2, (f1,)), Exchange(2, (), (b0,)), Exchange(3, (), (b1,))),
        (Exchange(0, (), (f0,)), Exchange(2, (b0,)), Exchange(2, (), (f1,)), Exchange(4, (b1,))),
    )
    assert len(lower(sound).order) == len(lower(sound))
    with pytest.raises(ScenarioError, match="use async") as caught:
        lower(Schedule(sound.rows, exchanges))
    assert "rank 0 blocks in 0SEND_F1 until 1RECV_F1 is posted" in str(caught.value)
    assert "rank 1 blocks in 1SEND_B0 until 0RECV_B0 is posted" in str(caught.value)
