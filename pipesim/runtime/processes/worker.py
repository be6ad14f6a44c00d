"""What `mpiexec` starts: `python -m pipesim.runtime.processes.worker FOLDER`.

It forks first, and the parent only posts how the child ended. Once `mpiexec` hears of a death it
kills all the others, and then nothing would tell which was the first.
"""

from __future__ import annotations

import os
import pickle
import sys
import time
import traceback
from pathlib import Path

from pipesim.errors import InputError
from pipesim.runtime.processes.board import Board, State
from pipesim.runtime.processes.watched import WatchedTransport

_PROCESS_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")


def main(folder: Path) -> int:
    process = next(int(os.environ[name]) for name in _PROCESS_VARIABLES if name in os.environ)
    board = Board(folder)
    if child := os.fork():
        board.post(process, pid=child)
        exit_code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        board.post(process, exit_code=exit_code, exited_at_s=time.monotonic())
        return int(exit_code != 0)
    try:
        function, timeout_s = pickle.loads((folder / "job").read_bytes())
        transport = WatchedTransport(board, timeout_s)
        result = function(transport)
        (folder / f"result-{process}").write_bytes(pickle.dumps(result))
        transport.barrier()
    except BaseException as error:
        is_input = isinstance(error, InputError)
        failure = error if is_input else traceback.format_exception_only(error)[-1].strip()
        (folder / f"failure-{process}").write_bytes(pickle.dumps(failure))
        os._exit(1)  # a normal exit would finalise MPI, which waits for the others
    board.post(process, state=State.DONE)
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
