"""The command line: the only layer that prints."""

import os

# Each idle thread of OpenBLAS spins for a tenth of a second; 2**20 cycles still bridge two calls.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
