import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pipesim
from pipesim.errors import InputError
from pipesim.schedule.catalog import FAMILIES, generate
from pipesim.schedule.shape import Shape
from pipesim.schedule.torch_csv import MAX_CSV_BYTES, format_schedule, parse_schedule, read_schedule
from tests.builders import only_result
from tests.schedule.random_orders import scenario_of

CLEAN = "0F0,(0F1;0B0)OVERLAP_F_B,0I1,0W1\n1F0,1B0,1F1,1B1\n"
WITH_TRANSFERS = [
    "0UNSHARD,0F0,0SEND_F0,0F1,0SEND_F1,0RECV_B0,0B0,0RECV_B1,0B1,0REDUCE_GRAD,0RESHARD",
    "1RECV_F0,1F0,1B0,1RECV_F1,1SEND_B0,1F1,1B1,1SEND_B1,1REDUCE_GRAD",
]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_written_schedule_reads_back(name):
    schedule = generate(name, Shape(4, FAMILIES[name].chunks, 10))
    again = parse_schedule(format_schedule(schedule))
    assert [row.tolist() for row in again.rows] == [row.tolist() for row in schedule.rows]


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.lower().replace(",", " , ").encode(),
        (CLEAN + "\n,,,\n").encode(),
        CLEAN.replace("\n", ";;\n").encode(),
        b'sep=;\n0F0;"(0F1;0B0)OVERLAP_F_B";0I1;0W1;;\n;1F0;1B0;;1F1;1B1',
        CLEAN.replace(",", ";").encode(),
        b'"0F0", "(0F1; 0B0)OVERLAP_F_B", "0I1", "0W1"\n"1F0","1B0","1F1","1B1"',
        CLEAN.replace(",", "  ").replace(";", "; ").encode(),
        "".join(f'"{line}",,\r\n' for line in CLEAN.splitlines()).encode(),
        ("My schedule\n\n# as in 0F0\n" + CLEAN).encode(),
        b",0,1,2,3\n0,0F0,(0F1;0B0)OVERLAP_F_B,0I1,0W1\nRank 1,1F0,1B0,1F1,1B1",
        CLEAN.replace("B0", "BW0").replace("1B1", "1BW1").replace("0I1", "0B1").encode(),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(saved, tmp_path):
    (tmp_path / "order.csv").write_bytes(saved)
    assert format_schedule(read_schedule(tmp_path / "order.csv")) == CLEAN


def test_the_older_dialect_is_known_by_weight_gradients_without_input_gradients():
    assert format_schedule(parse_schedule("0F0,0B0,0W0")) == "0F0,0I0,0W0\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0F0,0B0\n1B0,1F0", "row 2 (rank 1), column 1: 1B0 comes before 1F0"),
        ("\n0F0,,0F0,0B0", "row 2 (rank 0), column 3: 0F0 is repeated"),
        ("0F0,0F1,0B0", "column 2: 0B1 is missing; add it somewhere after this 0F1"),
        ("0F0,0B0,0B1", "column 3: 0F1 is missing; add it somewhere before this 0B1"),
        ("0F0,0F1,0B0,0B1\n1F0,1B0", "row 2 (rank 1): 1F1 is missing"),
        ("0F0,0I0\n1F0,0W0,1B0", "row 2 (rank 1), column 2: 0W0 is not with its stage"),
        ("0F0,0B0x", "column 2: '0B0x' is not an action"),
        ("0F0,0B", "column 2: '0B' is not an action"),
        ("0F0,0B0,0F999999999", "column 3: 0F999999999 names micro-batch 999999999, but no"),
        ("1F0,1B0", "no action has stage 0"),
        ("(0F0;0F1)OVERLAP_F_B", "column 1: a pair is one forward and one backward"),
        (",".join(f"{n}F{n}" for n in range(5000)), "has only 5000 passes"),
        ("0F0,0B0\n0UNSHARD", "row 2 (rank 1): rank 1 has no actions"),
        ("", "holds no actions"),
    ],
)
def test_a_fault_is_named_with_its_place(text, message):
    with pytest.raises(InputError) as error:
        parse_schedule(text)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0SEND_F1,", "", "column 4: 0SEND_F1 is missing; add it after this 0F1"),
        ("0F1,0SEND_F1", "0SEND_F1,0F1", "column 4: 0SEND_F1 comes before 0F1"),
        ("1RECV_F0,1F0", "1F0,1RECV_F0", "row 2 (rank 1), column 2: 1RECV_F0 comes after 1F0"),
        ("0RESHARD", "0SEND_F0", "column 11: 0SEND_F0 is repeated"),
        ("0RESHARD", "0SEND_B0", "column 11: 0SEND_B0 moves nothing"),
    ],
)
def test_a_faulty_transfer_is_named_with_its_place(old, new, message):
    with pytest.raises(InputError) as error:
        parse_schedule("\n".join(WITH_TRANSFERS).replace(old, new))
    assert message in str(error.value)


def test_transfers_block_where_the_file_puts_them():
    scenario = scenario_of(WITH_TRANSFERS, 2, transfers="blocking")
    scenario["costs"]["transfer"] = 0.5
    # 0F0 1, send .5, 1F0 1, 1B0 2, receive .5, send .5, 1F1 1, 1B1 2, send .5, 0B1 2
    assert only_result(scenario).step_time_s == 11


def test_two_sends_that_cross_deadlock_only_if_they_block():
    rows = [row.replace("1RECV_F1,1SEND_B0", "1SEND_B0,1RECV_F1") for row in WITH_TRANSFERS]
    assert only_result(scenario_of(rows, 2)).step_time_s == 9
    with pytest.raises(pipesim.ScenarioError, match=r"(?s)deadlock.*0SEND_F1.*1SEND_B0"):
        only_result(scenario_of(rows, 2, transfers="blocking"))


def test_a_deadlock_prints_its_cycle():
    with pytest.raises(pipesim.ScenarioError, match=r"(?s)0B0 before 1B0.*1F1 before 0F1"):
        only_result(scenario_of(["0F0,0B0,0F1,0B1", "1F0,1F1,1B0,1B1"], 2))


def test_a_file_past_the_limit_is_refused(tmp_path):
    (tmp_path / "huge.csv").write_bytes(b"," * (MAX_CSV_BYTES + 1))
    with pytest.raises(InputError, match=r"huge\.csv: larger than the limit"):
        read_schedule(tmp_path / "huge.csv")


@settings(max_examples=150)
@given(st.data())
def test_a_damaged_file_is_read_or_refused_but_never_crashes(data):
    text = data.draw(st.sampled_from([CLEAN, "\n".join(WITH_TRANSFERS)]))
    at, cut = data.draw(st.integers(0, len(text))), data.draw(st.integers(0, 9))
    damaged = text[:at] + data.draw(st.text('019FBIW,;"()\n\r ', max_size=4)) + text[at + cut :]
    try:
        schedule = parse_schedule(damaged)
    except InputError as error:
        assert "row" in str(error)
    else:
        assert sum(map(len, schedule.rows)) >= 2 * schedule.stages * schedule.microbatches
