"""A closer look at a PPO update."""

from torch import Tensor, nn

from esper.leyline.events import RatioExplosionDiagnostic, Transition
from esper.simic.buffer import RolloutBuffer
from esper.tamiyo.heads import Choice
from esper.tamiyo.space import HEADS

WORST = 5


def head_means(name: str, values: Tensor, choice: Choice, valid: Tensor) -> dict[str, float]:
    """Each head's mean over the steps where it had a choice. One that never did is left out."""
    free = choice.free[valid]
    heads = zip(HEADS, (values[valid] * free).sum(0).tolist(), free.sum(0).tolist(), strict=True)
    return {f"{name}/{head}": total / count for head, total, count in heads if count}


def head_changes(old: Choice, new: Choice, valid: Tensor) -> dict[str, float]:
    log_ratio = new.log_probs.detach() - old.log_probs
    return {
        **head_means("debug/kl", log_ratio.exp() - 1 - log_ratio, old, valid),
        **head_means("debug/ratio", log_ratio.exp(), old, valid),
        **head_means("debug/probability", old.log_probs.exp(), old, valid),
    }


def layer_gradient_norms(network: nn.Module) -> dict[str, float]:
    gradients = ((name, weight.grad) for name, weight in network.named_parameters())
    return {f"debug/gradient/{name}": g.norm().item() for name, g in gradients if g is not None}


def worst_transitions(buffer: RolloutBuffer, new: Choice) -> RatioExplosionDiagnostic:
    old_log_probs, new_log_probs = buffer.log_probs, new.log_probs.detach().sum(-1)
    moved = (new_log_probs - old_log_probs)[buffer.valid].abs()
    places = buffer.valid.nonzero()[moved.topk(min(WORST, len(moved))).indices].tolist()
    return RatioExplosionDiagnostic(
        tuple(
            Transition(
                env,
                step,
                buffer.spaces[env].decode(buffer.actions[env, step].tolist()),
                old_log_probs[env, step].item(),
                new_log_probs[env, step].item(),
            )
            for env, step in places
        )
    )
