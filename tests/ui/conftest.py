import threading
from pathlib import Path

import pytest

from pipesim.ui.server import listen
from pipesim.ui.start import start_from


@pytest.fixture(scope="module")
def address():
    """Of a server of our own on loopback, which opens with the example llama8."""
    server = listen(start_from(Path("llama8"), {"schedules": ["gpipe", "1f1b"]}), port=0)
    thread = threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02})
    thread.start()
    yield f"http://127.0.0.1:{server.port}/"
    server.shutdown()
    thread.join()
