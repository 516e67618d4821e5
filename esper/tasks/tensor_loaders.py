"""Reads a `DataLoader` over a `TensorDataset` a batch at a time, and not an example at a time."""

from collections.abc import Iterator
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    SequentialSampler,
    Subset,
    TensorDataset,
    default_collate,
)


def is_tensor_loader(loader: object) -> TypeGuard[DataLoader[Any]]:
    """Tell whether a loader only stacks rows of tensors, with no code of the user's involved."""
    if type(loader) is not DataLoader or loader.collate_fn is not default_collate:
        return False
    batcher: Any = loader.batch_sampler
    dataset, subsets = _inside_subsets(loader.dataset)
    if type(dataset) is not TensorDataset or loader.num_workers or loader.pin_memory:
        return False
    is_one_pass = type(batcher) is list or (
        type(batcher) is BatchSampler
        and type(batcher.sampler) in (SequentialSampler, RandomSampler)
        and len(batcher) <= len(dataset)
    )
    has_rows = all(type(each) in (list, range) and min(each, default=0) >= 0 for each in subsets)
    return is_one_pass and has_rows and all(map(_is_plain, dataset.tensors))


def gathered_batches(loader: DataLoader[Any]) -> Iterator[list[Tensor]]:
    """Yield the batches that such a loader would. All of its random draws precede the first."""
    dataset, subsets = _inside_subsets(loader.dataset)
    iter(loader)  # which draws a seed for its workers before the sampler draws its own
    for rows in list(loader.batch_sampler or ()):
        for indices in subsets:
            rows = [indices[row] for row in rows]
        index = torch.tensor(rows)
        yield [each.index_select(0, index) for each in dataset.tensors]


def _inside_subsets(dataset: Any) -> tuple[Any, list[Any]]:
    """Return the dataset inside any `Subset`s, and their indices from the outermost inwards."""
    subsets = []
    while type(dataset) is Subset:
        subsets.append(dataset.indices)
        dataset = dataset.dataset
    return dataset, subsets


def _is_plain(tensor: Tensor) -> bool:
    is_dense = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and tensor.is_cpu and tensor.is_contiguous()
