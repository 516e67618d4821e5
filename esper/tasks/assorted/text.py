"""Many small transformers on one text, for a policy that has to read its host."""

import random
from dataclasses import dataclass, replace

from esper.config import HostConfig
from esper.tasks.text.task import TextTask
from esper.tasks.text.windows import Windows

BATCH_TOKENS, STEP_TOKENS, VALIDATION_TOKENS, TEST_TOKENS = 192, 512, 4096, 16_384
SCARCE_TOKENS = (1500, 3000)


@dataclass(frozen=True)
class TextMix:
    source: TextTask

    def draw_host(self, draw: random.Random, large: bool) -> HostConfig:
        width = draw.choice((40, 44, 48, 56) if large else (12, 16, 20, 24, 28, 32))
        depth, heads = draw.choice((3, 3, 4)), draw.choice((1, 2, 4))
        mlp_ratio = draw.choice((2, 4) if large else (0, 0, 0, 1, 4))
        return HostConfig(width=width, depth=depth, heads=heads, mlp_ratio=mlp_ratio)

    def draw_task(self, draw: random.Random, host: HostConfig, large: bool) -> TextTask:
        """A large host gets so little text that it can learn it by heart."""
        source, context = self.source, draw.choice((4, 8, 16))
        tokens = draw.choice(SCARCE_TOKENS if large else (20_000, 1_000_000))
        config = replace(
            source.config,
            host=host,
            context=context,
            batch_size=BATCH_TOKENS // context,
            batches_per_step=draw.choice((4, 6) if large else (12, 16, 20)),
            step_val_size=STEP_TOKENS // context,
            optimizer="adamw",
            lr=draw.choice((3e-3, 1e-2)),
        )
        return replace(
            source,
            config=config,
            train=Windows.over(source.train.tokens, context)[: tokens // context],
            validation=Windows.over(
                source.validation.tokens, context, VALIDATION_TOKENS // context
            ),
            test=Windows.over(source.test.tokens, context, TEST_TOKENS // context),
        )
