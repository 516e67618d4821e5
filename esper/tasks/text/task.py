"""This module defines the task of predicting the next token, with a causal transformer."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from esper.config import HostConfig
from esper.errors import ConfigError
from esper.kasmina.calls import prediction_of
from esper.kasmina.hosts import TransformerHost
from esper.tasks.batches import send
from esper.tasks.task import Batch, StoredTask
from esper.tasks.text.corpus import TOKENIZER_FILE
from esper.tasks.text.documents import END
from esper.tasks.text.windows import Windows

WIDTH = 32


def checked_width(host: HostConfig) -> int:
    """Return the built-in transformer's width, and refuse one that its heads do not divide."""
    width = host.width or WIDTH
    if host.is_built_in and width % host.heads:
        raise ConfigError(f"task.host.heads ({host.heads}) must divide task.host.width ({width}).")
    return width


SCORING_TOKENS, GPU_SCORING_TOKENS = 1024, 16_384
SAMPLE_TOKENS, SAMPLE_TEMPERATURE = 80, 0.7


@dataclass(frozen=True, kw_only=True)
class TextTask(StoredTask[Windows]):
    """This language-modelling task supplies batches of tokens, and a default transformer."""

    tokenizer: Tokenizer

    def builtin_host(self) -> TransformerHost:
        """Build the default language model, a transformer sized by the `task.host` settings."""
        host, width = self.config.host, checked_width(self.config.host)
        sizes = self.tokenizer.get_vocab_size(), self.config.context, width
        return TransformerHost(*sizes, host.blocks, host.heads, host.mlp_ratio)

    def host_arguments(self) -> dict[str, int]:
        """Return the data's sizes, which a user's own model may take as constructor arguments."""
        return {"vocab_size": self.tokenizer.get_vocab_size(), "context": self.config.context}

    def files_for_use(self) -> dict[str, Any]:
        """Return the content of the files that are needed to tokenize new text."""
        return {
            "inputs.json": {"format": 1, "shape": [self.config.context]},
            TOKENIZER_FILE: json.loads(self.tokenizer.to_str()),
        }

    @property
    def step_validation(self) -> Windows:
        """Return the subset of validation sequences evaluated between the policy's decisions."""
        return self.validation.spread(self.config.step_val_size)

    def training_batches(self, index: Tensor, stream: torch.Generator) -> Iterator[Batch]:
        """Yield token sequences and their next-token targets, a batch for each row of `index`."""
        offsets = torch.randint(self.config.context, index.shape, generator=stream)
        for rows, offset in zip(index, offsets, strict=True):
            yield self._batch(self.train.gather(rows, offset))

    def scoring_batches(self, split: Windows) -> Iterator[Batch]:
        """Yield a split's token sequences and next-token targets in batches, for evaluation."""
        tokens = SCORING_TOKENS if self.device.type == "cpu" else GPU_SCORING_TOKENS
        size = max(tokens // split.context, 1)
        return (self._batch(split.gather(rows)) for rows in torch.arange(len(split)).split(size))

    @torch.no_grad()
    def sample(self, model: nn.Module) -> str:
        """Generate a short text from the model, with a fixed random seed."""
        model.eval()
        ids, stream = self.tokenizer.encode(END).ids, torch.Generator().manual_seed(0)
        for _ in range(SAMPLE_TOKENS):
            recent = torch.tensor([ids[-self.config.context :]], device=self.device)
            logits = prediction_of(model(recent))[0, -1, : self.tokenizer.get_vocab_size()]
            chances = (logits.float().cpu().nan_to_num() / SAMPLE_TEMPERATURE).softmax(0)
            ids.append(int(torch.multinomial(chances, 1, generator=stream)))
        return str(self.tokenizer.decode(ids))

    def _batch(self, windows: Tensor) -> Batch:
        windows = send(windows, self.device)
        return windows[:, :-1].contiguous(), windows[:, 1:]
