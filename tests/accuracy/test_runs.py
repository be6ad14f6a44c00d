import pytest

from pipesim.accuracy.published import published_runs
from pipesim.accuracy.runs import read_runs
from pipesim.errors import InputError

JOB = "model,cluster.accelerator,cluster.devices,parallel.pp,training.seq_len,training.global_batch"
HEADER = f"{JOB},measured.step_time_s,measured.peak_memory_gib"
CLEAN = f"{HEADER}\nllama3-8b,h100,16,2,8192,64,3.912,61.5\n"
SEMICOLONS = HEADER.replace(",", ";")


def read(tmp_path, text, encoding="utf-8", name="runs.csv"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return read_runs(tmp_path / name)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN.replace("\n", "\r\n"), "utf-8-sig"),
        (CLEAN.replace(",", "\t"), "utf-16"),
        (f"{HEADER.upper()},\n,,,\n Llama3-8B , H100 ,16.0,2,8192,64,3912e-3,61.5,\n", "utf-8"),
        (f"Läufe, März;;\n\n{SEMICOLONS}\nllama3-8b;h100;16;2;8192;64;3,912;61,5\n;;;\n", "cp1252"),
        (f"sep=;\n{SEMICOLONS}\nllama3-8b;h100;16;2;8.192;64;3,912;61,50\n", "utf-8"),
        (f"{SEMICOLONS}\nllama3-8b;h100;16;2;8\u202f192;64;3.912;61.5\n", "utf-8"),
        (f"{HEADER}\nllama3-8b,h100,\uff11\uff16,2,8192,64,3.912 s,61.5GiB\n", "utf-8"),
        (f'{HEADER}\nllama3-8b,h100,16,2,"8,192",64,3.912,61.5\n', "utf-8"),
        (f'{HEADER}\nllama3-8b,h100,16,2,8192,64,"3,912","61,5"\n', "utf-8"),
    ],
)
def test_a_table_reads_alike_however_it_was_saved(tmp_path, text, encoding):
    (clean,), (run,) = read(tmp_path, CLEAN), read(tmp_path, text, encoding)
    assert (run.measured.step_time_s, run.measured.peak_memory_gib) == (3.912, 61.5)
    assert run.job == clean.job


def test_columns_reach_the_schedule_and_presets(tmp_path):
    more = "model.layers,schedule.name,schedule.chunks,parallel.layers_per_stage,note"
    row = 'llama3-8b,h100,16,2,8192,64,3.9,,4,interleaved,2,"[1, 2, 1, 0]","1,234"'
    (run,) = read(tmp_path, f"{HEADER},{more}\n{row}\n", name="runs.txt")
    assert (run.job.schedule, run.work.layers_per_stage) == ("interleaved", (1, 2, 1, 0))
    assert (run.work.model.hidden, run.measured.peak_memory_gib) == (4096, None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header with a column such as measured.step_time_s"),
        (HEADER, "has no runs"),
        (CLEAN.replace("3.912", "-3"), "line 2: measured.step_time_s: expected a number"),
        (CLEAN.replace("3.912,61.5", ","), "line 2: measured.step_time_s: missing"),
        (CLEAN.replace("3.912,61.5", '"3,912",61'), "'3,912' may be 3.912 or 3912"),
        (CLEAN.replace("3.912,61.5", "3,912,61,5"), "line 2: has 10 cells under 8 columns"),
        (CLEAN.replace("step_time_s", "step_time"), "did you mean step_time_s"),
        (CLEAN.replace("parallel.pp", "pp"), "line 2: pp: unknown key"),
        (CLEAN.replace("parallel.pp", "cluster.devices"), "cluster.devices: is a column twice"),
        (CLEAN.replace(",16,", ",15,"), "line 2: cluster.devices: 15 is not a multiple"),
        (CLEAN.replace("_gib", "_gib,schedule").replace("61.5", "1,2f2b"), "line 2: schedule.name"),
        (CLEAN + CLEAN.splitlines(True)[1] * 5000, "past the limit of 5,000 rows"),
    ],
    ids=range(12),
)
def test_a_bad_table_names_its_line_and_column(tmp_path, text, message):
    with pytest.raises(InputError, match=message) as error:
        read(tmp_path, text)
    assert "runs.csv" in str(error.value)


ROW = CLEAN.splitlines()[1]


@pytest.mark.parametrize(
    ("column", "key"),
    [
        ("micro_batch_size", "training.micro_batch"),
        ("parallel_tp", "parallel.tp"),
        ("chunks", "schedule.chunks"),
        ("Tensor parallel size", "parallel.tp"),
        ("VPP", "schedule.chunks"),
    ],
)
def test_a_setting_under_another_name_is_not_ignored(tmp_path, column, key):
    with pytest.raises(InputError, match=f"rename the column to {key}"):
        read(tmp_path, f"{HEADER},{column}\n{ROW},2\n")


@pytest.mark.parametrize(
    "text",
    [
        f"id,{HEADER}\n#1,{ROW}\n#2,{ROW}\n# an older run,{ROW}\n",
        f"No.,{HEADER}\n1,{ROW}\n2,{ROW}\n",
        f"{HEADER}\n,,,,tokens,sequences,s,GiB\n{ROW}\n{ROW}\n",
        f"{HEADER}\n{ROW}\n{ROW}\nTotal,,32,,,,7.824,123\n",
        f'{HEADER},note\n{ROW},"two\nlines"\n{ROW},5" disk\n',
    ],
    ids=range(5),
)
def test_every_run_is_read_and_no_other_row(tmp_path, text):
    assert [run.measured.step_time_s for run in read(tmp_path, text)] == [3.912, 3.912]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f'{HEADER},note\n{ROW},"open\n{ROW},b\n', "line 2: has a quote that is not closed"),
        (f'{HEADER},note\n{ROW},"open\n{ROW},"b"\n', "line 2: has a quote that is not closed"),
        (f"{HEADER}\n,,,,,,ms,GiB\n{ROW}\n", "step_time_s: is not read in 'ms'"),
    ],
    ids=range(3),
)
def test_what_would_be_misread_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


def test_a_name_that_starts_like_a_summary_is_a_run():
    assert len(runs := published_runs()) == 386 + 293 + 17
    assert not [warning for run in runs for warning in run.warnings]
