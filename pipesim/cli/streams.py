"""Standard output and error that may be full, closed, or a pipe whose reader has left."""

from __future__ import annotations

import errno
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO, cast

from pipesim.errors import InputError, reason_of

READER_LEFT = 141  # what a shell reports of a program that SIGPIPE ended


@contextmanager
def checked_streams() -> Iterator[None]:
    out, err = _Checked(sys.stdout, is_result=True), _Checked(sys.stderr, is_result=False)
    with redirect_stdout(cast(TextIO, out)), redirect_stderr(cast(TextIO, err)):
        yield


class _Checked:
    """A result that cannot be written is an error. A remark that cannot is dropped."""

    def __init__(self, stream: TextIO | None, is_result: bool) -> None:
        if isinstance(stream, io.TextIOWrapper):  # a console that lacks × still gets the rest
            stream.reconfigure(errors="replace")
        self._is_closed, self._is_result = stream is None, is_result
        self._stream = stream or io.StringIO()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        if not text:  # click probes a stream with empty bytes and text
            return io.StringIO().write(text)
        try:
            self._stream.write(text)
            self._stream.flush()
            if self._is_closed:
                raise OSError(errno.EBADF, "it is closed")
        except OSError as error:
            self._give_up(error)
        return len(text)

    def _give_up(self, error: OSError) -> None:
        with suppress(OSError), open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), self._stream.fileno())  # or Python would try again at exit
        if self._is_result and isinstance(error, BrokenPipeError):
            raise SystemExit(READER_LEFT)
        if self._is_result:
            problem = f"cannot be written ({reason_of(error)}); send it somewhere else"
            raise InputError(problem, file="standard output")
