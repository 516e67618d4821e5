"""Builds the optimizer of a drawn host whose body is trained and whose head is new."""

from torch.optim import Optimizer

from esper.tasks.optimizers import Parameters, new_optimizer

FINE_TUNING = 1 / 30  # of the learning rate, for what has been trained


def head_and_body(head: frozenset[str], rate: float, parameters: Parameters) -> Optimizer:
    """Build AdamW at `rate` for the parameters named in `head`, and at less for the others."""
    new = [each for name, each in parameters.named_parameters() if name in head]
    body = [each for name, each in parameters.named_parameters() if name not in head]
    if not new:
        return new_optimizer("adamw", rate * FINE_TUNING, 0.9, body)
    optimizer = new_optimizer("adamw", rate, 0.9, new)
    optimizer.add_param_group({"params": body, "lr": rate * FINE_TUNING})
    return optimizer
