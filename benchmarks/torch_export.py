"""Export every schedule, run it in real PyTorch on gloo, and compare with an unpipelined step.

With files as arguments it runs those instead. It uses torch's private CSV loader, as of 2.13.0.
"""

import argparse
import copy
import logging
import multiprocessing
import os
import re
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage
from torch.distributed.pipelining.schedules import _PipelineScheduleRuntime

WIDTH = 8
TOLERANCE = 1e-10  # in float64 only the order of summation differs
TIMEOUT = timedelta(seconds=60)


def gradient_error(path: Path, rank: int) -> float:
    """The largest difference in this rank's gradients, after one step of a small MLP."""
    rows = [re.findall(r"(\d+)[FBIW](\d+)", line) for line in path.read_text().splitlines()]
    stages, microbatches = (1 + max(int(cell[k]) for row in rows for cell in row) for k in (0, 1))
    mine = sorted({int(stage) for stage, _ in rows[rank]})
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(stages)]
    for block in blocks:  # keeps the signal alive through many stages
        nn.init.orthogonal_(block[0].weight)
    x, y = torch.randn(2, 2 * microbatches, WIDTH)
    whole = copy.deepcopy(nn.Sequential(*blocks))
    nn.MSELoss()(whole(x), y).backward()

    piped = [PipelineStage(blocks[s], s, stages, torch.device("cpu")) for s in mine]
    runtime = _PipelineScheduleRuntime(piped, microbatches, loss_fn=nn.MSELoss())
    runtime._load_csv(str(path), format="compute_only")
    runtime.step(*[x] * (0 in mine), target=y if stages - 1 in mine else None)
    differences = [
        (ours.grad - theirs.grad).abs().max()
        for s in mine
        for ours, theirs in zip(blocks[s].parameters(), whole[s].parameters(), strict=True)
    ]
    return torch.stack(differences).max().nan_to_num(float("inf")).item()


def run_rank(rank: int, ranks: int, paths: list[Path], store: str, errors) -> None:
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    dist.init_process_group("gloo", store, TIMEOUT, ranks, rank)
    for number, path in enumerate(paths):
        errors[number * ranks + rank] = gradient_error(path, rank)
        dist.barrier()
    dist.destroy_process_group()


def run_in_torch(paths: list[Path]) -> dict[Path, float]:
    """The error of each file; infinite if it, or one of its size before it, made a rank fail."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    context, found = multiprocessing.get_context("fork"), {}
    size_of = {path: len(path.read_text().splitlines()) for path in paths}
    for ranks in sorted(set(size_of.values())):
        batch = [path for path in paths if size_of[path] == ranks]
        errors = context.Array("d", [float("inf")] * (ranks * len(batch)))
        with tempfile.TemporaryDirectory() as folder:
            shared = (ranks, batch, Path(folder, "store").as_uri(), errors)
            workers = [context.Process(target=run_rank, args=(r, *shared)) for r in range(ranks)]
            for worker in workers:
                worker.start()
            for worker in workers:
                worker.join()
        found |= {path: max(errors[n * ranks : (n + 1) * ranks]) for n, path in enumerate(batch)}
    return found


def export_all(folder: Path) -> list[Path]:
    import pipesim
    from pipesim.formats.torch_csv import export_torch_csv
    from pipesim.schedule.catalog import FAMILIES

    paths = []
    for ranks, microbatches in ((1, 3), (2, 1), (2, 5), (3, 2), (3, 7), (4, 8), (4, 9)):
        entries = [name for name, family in FAMILIES.items() if family.fits_csv]
        entries += [{"name": "interleaved-zb", "chunks": 3}]
        entries += [
            {"name": "auto", "chunks": v, "max_in_flight": k} for v in (1, 2) for k in (2, 5)
        ]
        scenario = {
            "parallel": {"pp": ranks},
            "training": {"microbatches": microbatches},
            "costs": {"forward": 1, "backward_input": 1.2, "backward_weight": 0.7, "transfer": 0.1},
            "schedules": entries,
        }
        for result in pipesim.simulate(scenario, engine="fast").results:
            paths.append(folder / f"{result.label}.{ranks}x{microbatches}.csv")
            paths[-1].write_text(export_torch_csv(result))
    return paths


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    with tempfile.TemporaryDirectory() as folder:
        errors = run_in_torch(parser.parse_args().files or export_all(Path(folder)))
    for path, error in errors.items():
        print(f"{'ok   ' if error <= TOLERANCE else 'WRONG'} {error:8.1e}  {path.name}")
    print(f"{len(errors)} schedules in torch {torch.__version__}; worst {max(errors.values()):.1e}")
    return int(max(errors.values()) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
