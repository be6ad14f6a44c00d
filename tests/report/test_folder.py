import csv
import io
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from matplotlib.image import imread, imsave

from pipesim.errors import InputError
from pipesim.report.csv_text import csv_text
from pipesim.report.folder import default_folder, distinct_stems, write_folder


@pytest.fixture(scope="module")
def png():
    file = io.BytesIO()
    imsave(file, [[0, 1]])
    return file.getvalue()


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


@given(st.text("a./\\:~ \0é", max_size=8))
@example("../../outside")
@example("/etc/passwd")
@example("..")
@example("C:\\x\\..\\y")
@example("模" * 200)
def test_a_name_is_one_folder_under_reports(name):
    folder = default_folder(name)
    assert folder.resolve().parent == Path("reports").resolve()
    assert len(folder.name.encode()) < 255 and not set(folder.name) & set("/\\:\0")


@given(st.lists(st.text("aA-2/.", max_size=3), max_size=12))
def test_labels_never_share_a_file(labels):
    assert len({stem.lower() for stem in distinct_stems(labels)}) == len(labels)


def test_only_pictures_of_an_earlier_report_are_removed(tmp_path, png):
    write_folder(tmp_path, {"timeline-old.png": png, "bubble.png": png})
    (tmp_path / "timeline-kept.png").write_bytes((tmp_path / "timeline-old.png").read_bytes())
    (tmp_path / "timeline-mine.png").write_bytes(png)
    write_folder(tmp_path, {"bubble.png": png})
    assert set(contents(tmp_path)) - {".pipesim-report.json"} == {
        "bubble.png",
        "timeline-kept.png",
        "timeline-mine.png",
    }
    assert (imread(tmp_path / "bubble.png") == imread(io.BytesIO(png))).all()


def test_a_report_that_cannot_be_written_leaves_the_earlier_one_whole(tmp_path, png):
    write_folder(tmp_path, {"a.csv": "old", "old.png": png})
    (tmp_path / "z.json").mkdir()
    before = contents(tmp_path)
    with pytest.raises(InputError, match=r"z\.json"):
        write_folder(tmp_path, {"a.csv": "new", "z.json": "new"})
    assert contents(tmp_path) == before


def test_text_stays_text_in_a_csv():
    labels = ["=1+1", "+x", "-x", "@x", "\t=x", 'a,"b"\nc']
    text = csv_text({"label": label, "gain": -0.5, "rank": None, "n": 2**60} for label in labels)
    rows = list(csv.DictReader(io.StringIO(text)))
    assert [row.pop("label") for row in rows] == [f"'{label}" for label in labels[:5]] + labels[5:]
    assert all(row == {"gain": "-0.5", "rank": "", "n": str(2**60)} for row in rows)
