"""This module holds the measurements of a saved workload that need a process of their own.

Each prints JSON. Nothing of Esper's is imported until its side needs it.
"""

import json
import os
import re
import sys
import time
from pathlib import Path

import torch
from joblib import cpu_count
from torch.optim.optimizer import register_optimizer_step_pre_hook

from experiments.benchmarks import careful_loop
from experiments.benchmarks.careful_loop import Workload


def first_batch(work: Workload) -> None:
    """Print the seconds from `import esper` until the default `grow` has its first gradients."""

    def stop(*_: object) -> None:
        print(time.perf_counter() - started, flush=True)
        os._exit(0)

    work.optimizer(work.model.parameters())  # PyTorch imports the rest of itself for an optimizer
    register_optimizer_step_pre_hook(stop)
    started = time.perf_counter()
    work.grow()
    sys.exit("No optimizer took a step.")


def peak_memory(work: Workload, grows: bool) -> float:
    """Return the most GB that are resident under the default `grow`, or in the careful loop."""
    if grows:
        work.grow()
    else:
        careful_loop.train(work.model, work)
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e9


def train_and_export(work: Workload, to: str) -> None:
    """Do in plain PyTorch what `esper-grow` does: train a model, save it and export it."""
    careful_loop.train(model := work.new_model(), work.with_channels_last())
    torch.save(model.state_dict(), Path(to, "model.pt"))
    program = torch.export.export(
        model.eval(), work.train[0][:1], dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]
    )
    torch.export.save(program, Path(to, "model.pt2"))


if __name__ == "__main__":
    torch.set_num_threads(cpu_count())
    arguments = json.loads(sys.argv[2])
    saved = torch.load(arguments.pop("path"), weights_only=False)
    print(json.dumps(globals()[sys.argv[1]](saved, **arguments)))
