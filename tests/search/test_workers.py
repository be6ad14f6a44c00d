import os

import pytest

from pipesim.search import workers


def test_a_call_made_meanwhile_sees_its_argument_as_it_was(monkeypatch):
    monkeypatch.setattr(workers, "local_cores", lambda: 2)
    values = [1, 2]
    with workers.meanwhile(sum, values) as result:
        values.append(3)
        assert result() == 3


@pytest.mark.parametrize("cores", [1, 2])
def test_without_another_process_the_call_is_made_here(monkeypatch, cores):
    def refuse(workers):
        raise OSError("no semaphores")

    monkeypatch.setattr(workers, "local_cores", lambda: cores)
    monkeypatch.setattr(workers, "_process_executor", refuse)
    with workers.meanwhile(os.path.basename, "a/b") as result:
        assert result() == "b"
