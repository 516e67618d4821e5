"""Counts the FLOPs that one model's training run may spend, and those that it has spent."""

from dataclasses import dataclass

MOST_UNSPENT = 0.005  # of the budget; more than this goes on a last, short batch


@dataclass
class Budget:
    """Tracks a training run's FLOP budget, to decide which batches the model can afford.

    Each example that is offered adds `allowance` to what is `granted`, whether or not it is trained
    on. If the budget `binds`, the model skips batches until it can pay for one.
    """

    binds: bool
    allowance: float
    cost: float  # of training on one example, in this step
    granted: float = 0.0
    spent: float = 0.0

    def take(self, examples: float) -> bool:
        """Credit a batch's FLOP allowance, and return whether the budget then paid for it."""
        self.granted += self.allowance * examples
        if affords := not self.binds or self.spent + self.cost * examples <= self.granted:
            self.spent += self.cost * examples
        return affords

    def charge(self, examples: float) -> None:
        """Add a batch's FLOPs to those spent, without checking that the budget covers them."""
        self.spent += self.cost * examples
        self.granted += (self.cost if self.binds else self.allowance) * examples

    def take_remainder(self) -> int:
        """Spend leftover FLOPs on one last, short batch, and return its size (0 for none)."""
        left = self.granted - self.spent
        if not self.binds or left <= max(MOST_UNSPENT * self.granted, self.cost):
            return 0
        examples = max(round(left / self.cost), 2)  # one alone would fail in a batch norm
        self.spent += self.cost * examples
        return examples
