"""The command and environment that keep an MPI job on this machine, one thread a process."""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

from pipesim.errors import InputError
from pipesim.runtime.mpi import INSTALL_ADVICE

_ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1"
)
# glibc otherwise hands freed arrays back to the system, and a task's time then depends on how many
# fresh pages it touches, which differs between schedules. Accelerators' allocators cache likewise.
_KEEP_FREED_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(2**40), "MALLOC_MMAP_THRESHOLD_": str(2**25)}
_OPEN_MPI = (
    "--oversubscribe --bind-to none --mca mpi_yield_when_idle 1 --mca pml ob1 --mca btl self,vader"
)
_OPEN_MPI_4 = (  # without ssh, and with its own messages on the loopback interface
    "--mca plm isolated --mca oob_tcp_if_include 127.0.0.1/8 --mca oob_tcp_disable_ipv6_family 1"
)
_MPICH = "-launcher fork -hosts 127.0.0.1 -localhost 127.0.0.1"
_MPICH_LOCAL = {"UCX_TLS": "self,sm", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}


def find_mpiexec() -> str | None:
    """One beside Python comes first, since mpi4py prefers that environment's library too."""
    if not hasattr(os, "fork") or not importlib.util.find_spec("mpi4py"):
        return None
    beside_python = shutil.which("mpiexec", path=Path(sys.executable).parent)
    return beside_python or shutil.which("mpiexec")


def mpiexec_command(processes: int) -> tuple[list[str], dict[str, str]]:
    if not (mpiexec := find_mpiexec()):
        raise InputError(f"needs mpi4py and mpiexec, on Linux or macOS; {INSTALL_ADVICE}")
    command = [mpiexec, "-n", str(processes)]
    search_path = os.pathsep.join(os.path.abspath(folder) for folder in sys.path)
    environment = _KEEP_FREED_MEMORY | os.environ | _ONE_THREAD | {"PYTHONPATH": search_path}
    version = _version(mpiexec)
    if open_mpi := re.search(r"\((?:OpenRTE|Open MPI)\) (\d+)", version):
        command += _OPEN_MPI.split() + (_OPEN_MPI_4.split() if int(open_mpi[1]) < 5 else [])
        command += ["--allow-run-as-root"] if os.geteuid() == 0 else []
    elif "HYDRA" in version:
        command += _MPICH.split()
        environment = _MPICH_LOCAL | environment
    return command, environment


@cache
def _version(mpiexec: str) -> str:
    return subprocess.run([mpiexec, "--version"], capture_output=True, text=True).stdout
