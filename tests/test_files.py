import pytest

from pipesim.errors import InputError
from pipesim.files import read_text, staged_folder, write_text


def test_a_failure_leaves_the_earlier_files_whole(tmp_path):
    (tmp_path / "a.txt").write_text("old")
    with pytest.raises(KeyboardInterrupt), staged_folder(tmp_path) as draft:
        (draft / "a.txt").write_text("new")
        raise KeyboardInterrupt
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"a.txt": "old"}


def test_success_replaces_its_own_files_and_keeps_the_users(tmp_path):
    for name in ("a.txt", "mine.txt"):
        (tmp_path / name).write_text("old")
    with staged_folder(tmp_path) as draft:
        (draft / "a.txt").write_text("new")
    files = {file.name: file.read_text() for file in tmp_path.iterdir()}
    assert files == {"a.txt": "new", "mine.txt": "old"}


def test_a_place_that_cannot_be_written_is_bad_input(tmp_path):
    (tmp_path / "file").write_text("")
    with pytest.raises(InputError, match="cannot be written"):
        write_text(tmp_path / "file" / "below.txt", "text")


def test_a_binary_file_is_refused(tmp_path):
    (tmp_path / "image").write_bytes(b"\x89PNG\r\n\x1a\n\0\0\0\r")
    with pytest.raises(InputError, match="not a text file"):
        read_text(tmp_path / "image")
