"""What each process runs: `python -m pipesim.runtime.processes.worker FOLDER PROCESS`."""

from __future__ import annotations

import pickle
import sys
import traceback
from pathlib import Path

from pipesim.errors import InputError
from pipesim.runtime.processes.board import Board, State
from pipesim.runtime.processes.mailbox import MailboxTransport


def main(folder: Path, process: int) -> int:
    try:
        function, timeout_s = pickle.loads((folder / "job").read_bytes())
        result = function(MailboxTransport(folder, process, timeout_s))
        (folder / f"result-{process}").write_bytes(pickle.dumps(result))
    except Exception as error:
        is_input = isinstance(error, InputError)
        failure = error if is_input else traceback.format_exception_only(error)[-1].strip()
        (folder / f"failure-{process}").write_bytes(pickle.dumps(failure))
        return 1
    Board(folder).post(process, state=State.DONE)
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), int(sys.argv[2])))
