"""Shard the part of a model that suits a short budget, and compare it with the whole.

It runs as one process on a CPU. Under `torchrun`, use the usual process group and give each rank
its share of the batches.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from torchvision.ops import MLP

import esper

pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
rows = pixels.float() / 16
UPDATES, BATCH_SIZE = 40, 64  # of the whole model


def train(model, updates):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
    decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, round(updates))
    for batch in torch.randint(1300, (round(updates), BATCH_SIZE)):
        F.cross_entropy(model(rows[batch]), labels[batch]).backward()
        optimizer.step()
        optimizer.zero_grad()
        decay.step()


dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
torch.manual_seed(0)  # every rank must build the same weights
whole = MLP(64, [1024, 1024, 10])
budget = {"train_examples": BATCH_SIZE * UPDATES, "dataset_size": 1300}
chosen = esper.subnetwork(whole, rows[:BATCH_SIZE], **budget)

fully_shard(chosen.model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
train(chosen.model, UPDATES / chosen.flops_ratio)  # the same compute
gathered = get_model_state_dict(chosen.model, options=StateDictOptions(full_state_dict=True))
dist.destroy_process_group()

train(whole, UPDATES)
print(esper.compare(chosen.to_full(gathered), whole, [(rows[1300:], labels[1300:])]))
