"""One of two processes that train a model together: `python -m tests.api.two_ranks RANK FOLDER`."""

import sys
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import esper
from tests.api.own_loop import IMAGES, LABELS, stack

OPTIONS = {"policy": "random", "episode_length": 6, "quiet": True}


def train(model, wrapper, controller, rows, steps=6):
    """Two batches make an update, which is clipped before the controller hears of it."""
    optimizer = torch.optim.SGD(model.parameters(), 0.02)

    def loss():
        return F.cross_entropy(wrapper(IMAGES[rows]), LABELS[rows])

    for _ in range(steps):
        with getattr(wrapper, "no_sync", torch.enable_grad)():
            loss().backward()
        (last := loss()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        controller.after_batch(last)
        optimizer.step()
        optimizer.zero_grad()
        controller.after_validation(loss)
    return [asdict(record) for record in controller.result().history], model.state_dict()


def attach(model, rows, **options):
    controller = esper.attach(model, IMAGES, **OPTIONS | options)
    controller.after_validation(lambda: F.cross_entropy(model(IMAGES[rows]), LABELS[rows]))
    return controller


def without_norms():
    torch.manual_seed(0)
    model = stack()
    for block in model[:3]:
        del block[1]
    return model


def main(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    rows, found = slice(rank, None, 2), {}
    torch.manual_seed(rank)

    wrapper = DistributedDataParallel(model := stack())
    found["wrapped first"] = train(model, wrapper, attach(wrapper, rows, seed=rank), rows)

    controller = attach(model := without_norms(), rows, policy=folder / "recipe.yaml")
    found["attached first"] = train(model, DistributedDataParallel(model), controller, rows)

    with pytest.raises(esper.ConfigError, match="different weights"):
        train(model := stack(), model, attach(model, rows), rows, 1)
    alone = [dist.new_group([each]) for each in range(2)][rank]
    found["apart"] = train(
        model := stack(), model, attach(model, rows, process_group=alone), rows, 1
    )

    with pytest.raises(esper.ConfigError, match="chose differently"):
        attach(stack(), rows, policy=folder / "recipe.yaml" if rank else "never")
    with pytest.raises(esper.ConfigError, match="under FSDP"):
        attach(fully_shard(stack(), mesh=dist.init_device_mesh("cpu", (2,))), rows)
    with pytest.raises(esper.ConfigError, match=r"esper\.attach"):
        esper.grow(DistributedDataParallel(stack()), [(IMAGES, LABELS)], [(IMAGES, LABELS)])
    torch.save(found, folder / f"{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
