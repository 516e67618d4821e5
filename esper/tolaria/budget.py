"""What an episode may spend on training, and what it has spent."""

from dataclasses import dataclass

MOST_UNSPENT = 0.005  # of the budget; more than this goes on a last, short batch


@dataclass
class Budget:
    """In FLOPs. Each example of a step's batches adds `allowance`, whether it is trained on or not.

    If the budget `binds`, a host passes over a batch until it can pay for it.
    """

    binds: bool
    allowance: float
    cost: float  # of training on one example, in this step
    granted: float = 0.0
    spent: float = 0.0

    def take(self, examples: float) -> bool:
        """Offer a batch. If the host is to train on it, it has been paid for."""
        self.granted += self.allowance * examples
        if affords := not self.binds or self.spent + self.cost * examples <= self.granted:
            self.spent += self.cost * examples
        return affords

    def charge(self, examples: float) -> None:
        """Record a batch of a run that paces itself, and so never has to pass over one."""
        self.spent += self.cost * examples
        self.granted += (self.cost if self.binds else self.allowance) * examples

    def take_remainder(self) -> int:
        """How many examples the last batch has, or 0 if the remainder is not worth one."""
        left = self.granted - self.spent
        if not self.binds or left <= max(MOST_UNSPENT * self.granted, self.cost):
            return 0
        examples = max(round(left / self.cost), 2)  # one alone would fail in a batch norm
        self.spent += self.cost * examples
        return examples
