"""This module implements proximal policy optimisation (PPO) over whole episodes."""

import math
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from esper.config import PPOConfig
from esper.leyline.events import RatioExplosionDiagnostic, Transition, Update
from esper.simic.buffer import RolloutBuffer, evaluate, generalized_advantages
from esper.tamiyo.heads import Choice, PolicyNetwork
from esper.tamiyo.space import HEADS

KL_STOP = 1.5  # an update stops early at this multiple of `ppo.target_kl`
WORST = 5  # transitions that a report of exploding ratios lists


@dataclass(frozen=True)
class _Targets:
    """These are the advantages, old values and returns that one PPO update's loss uses."""

    advantages: Tensor
    values: Tensor
    returns: Tensor


@dataclass
class PPOAgent:
    """The agent trains a policy network by PPO, with one update for each batch of episodes."""

    network: PolicyNetwork
    config: PPOConfig
    epochs: int = 1
    anneal_rounds: int = 0
    compile: bool = False

    def __post_init__(self) -> None:
        self.optimizer = _adam(self.network, self.config)
        self.rounds_done = 0
        self.usual_total = 0.0  # a running mean of what an episode earns
        self._evaluate = torch.compile(evaluate) if self.compile else evaluate

    def update(self, buffer: RolloutBuffer, debug: bool = False) -> Update:
        """Run one PPO update and return its statistics, undoing it if anything is not finite."""
        valid, before = buffer.valid, deepcopy(self.state_dict())
        with torch.no_grad():
            old, values = self._evaluate(self.network, buffer)
        targets, stats = self._targets(buffer, values)
        stats |= _head_means("entropy", old.entropies, old, valid)
        entropy_coef = self.entropy_coef(stats.get("entropy/op", 1.0))
        stats |= {"entropy_coef": entropy_coef, "early_stop_epoch": 0}

        for epoch in range(self.epochs):
            loss, new, measured = self._loss(buffer, targets, entropy_coef)
            stats |= measured
            if epoch and self._should_stop_early(measured):
                stats["early_stop_epoch"] = epoch
                break
            self.optimizer.zero_grad()
            loss.backward()
            stats |= _layer_gradient_norms(self.network) if debug else {}
            norm = nn.utils.clip_grad_norm_(self.network.parameters(), self.config.max_grad_norm)
            stats["gradient_norm"] = norm.item()
            self.optimizer.step()

        # Update the normaliser last, so that PPO saw the observations just as the actors did.
        self.network.adjust_scale(buffer.observations[:, :-1][valid])
        finite = all(tensor.isfinite().all() for tensor in self.network.state_dict().values())
        stats["discarded"] = not (finite and all(map(math.isfinite, stats.values())))
        if stats["discarded"]:
            self.load_state_dict(before)
        else:
            change = buffer.rewards.sum(1).mean().item() - self.usual_total
            self.usual_total += change / min(self.rounds_done + 1, 10)
        self.rounds_done += 1
        stats |= _head_changes(old, new, valid) if debug else {}
        return Update(stats, _worst_transitions(buffer, new))

    def state_dict(self) -> dict[str, Any]:
        """Return the network's weights, the optimizer's state and the running statistics."""
        return {
            "network": self.network.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "rounds_done": self.rounds_done,
            "usual_total": self.usual_total,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self.network.load_state_dict(state["network"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.rounds_done, self.usual_total = state["rounds_done"], state["usual_total"]

    def entropy_coef(self, op_entropy: float) -> float:
        """Return the weight of the entropy bonus for the current PPO update.

        It is annealed down to a floor, which rises as the choice of operation grows certain.
        """
        config = self.config
        if not self.anneal_rounds:
            return config.entropy_coef
        progress = min(self.rounds_done / self.anneal_rounds, 1.0)
        annealed = config.entropy_coef + progress * (config.entropy_coef_end - config.entropy_coef)
        return max(annealed, config.entropy_floor * (1 - op_entropy))

    def _should_stop_early(self, measured: dict[str, float]) -> bool:
        """Say whether the policy has moved too far for another epoch.

        The largest ratio is checked too, because the mean KL misses one rare action that runs away.
        """
        config = self.config
        return measured["kl"] > KL_STOP * (config.target_kl or math.inf) or (
            measured["ratio_max"] > (config.max_ratio or math.inf)
        )

    def _targets(self, buffer: RolloutBuffer, head: Tensor) -> tuple[_Targets, dict[str, float]]:
        valid, config = buffer.valid, self.config
        values = buffer.values(head)
        advantages, residuals = (
            generalized_advantages(buffer.rewards, values, valid, config.gamma, gae_lambda)[valid]
            for gae_lambda in (config.gae_lambda, 1.0)
        )
        old, scale = head[:, :-1][valid], buffer.value_scale.expand_as(valid)[valid]
        returns = old + advantages / scale
        # Even out the groups' scales, but only halfway. Unscaled, the hosts with large gains would
        # dominate. Fully scaled, the policy learns not to grow, as most hosts lose a little by it.
        advantages = advantages * (scale.max() / scale).sqrt()
        if len(valid) > 1:
            normalised = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
        else:  # centring a lone episode would erase whether it went well
            normalised = advantages / (advantages.square().mean().sqrt() + 1e-8)
        # Explained variance is measured on the actual returns, and not on GAE's targets.
        stats = {
            "explained_variance": _explained_variance(residuals + values[:, :-1][valid], residuals),
            "explained_variance_head": _explained_variance(residuals + scale * old, residuals),
        }
        return _Targets(normalised, old, returns), stats

    def _loss(
        self, buffer: RolloutBuffer, targets: _Targets, entropy_coef: float
    ) -> tuple[Tensor, Choice, dict[str, float]]:
        valid, config = buffer.valid, self.config
        choice, head = self._evaluate(self.network, buffer)
        log_ratio = (choice.log_probs.sum(-1) - buffer.log_probs)[valid]
        ratio = log_ratio.exp()
        clipped = ratio.clamp(1 - config.clip_ratio, 1 + config.clip_ratio)
        policy_loss = -torch.min(ratio * targets.advantages, clipped * targets.advantages).mean()

        values = head[:, :-1][valid]
        held = values.clamp(targets.values - config.value_clip, targets.values + config.value_clip)
        errors = torch.max((values - targets.returns) ** 2, (held - targets.returns) ** 2)
        value_loss = errors.mean() / 2

        weights = [1.0 if head in ("op", "slot") else config.detail_entropy for head in HEADS]
        entropy = (choice.entropies * torch.tensor(weights)).sum(-1)[valid].mean()
        loss = policy_loss + config.value_coef * value_loss - entropy_coef * entropy
        measured = {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "kl": (ratio - 1 - log_ratio).mean(),
            "clip_fraction": (ratio != clipped).float().mean(),
            "ratio_mean": ratio.mean(),
            "ratio_min": ratio.min(),
            "ratio_max": ratio.max(),
        }
        return loss, choice, {name: value.item() for name, value in measured.items()}


def _adam(network: PolicyNetwork, config: PPOConfig) -> torch.optim.Adam:
    biases = network.policy_biases() if config.bias_lr else []
    others = [each for each in network.parameters() if not any(each is bias for bias in biases)]
    groups: list[dict[str, Any]] = [{"params": others}]
    if biases:
        groups.append({"params": biases, "lr": config.bias_lr})
    return torch.optim.Adam(groups, config.lr, (config.momentum, 0.999), eps=1e-5, fused=True)


def _explained_variance(returns: Tensor, errors: Tensor) -> float:
    variance = returns.var(correction=0).item()
    return 1 - errors.var(correction=0).item() / variance if variance > 1e-12 else 0.0


def _head_means(name: str, values: Tensor, choice: Choice, valid: Tensor) -> dict[str, float]:
    """Return a statistic's mean for each action head, over steps with several legal choices."""
    free = choice.free[valid]
    heads = zip(HEADS, (values[valid] * free).sum(0).tolist(), free.sum(0).tolist(), strict=True)
    return {f"{name}/{head}": total / count for head, total, count in heads if count}


def _head_changes(old: Choice, new: Choice, valid: Tensor) -> dict[str, float]:
    log_ratio = new.log_probs.detach() - old.log_probs
    return {
        **_head_means("debug/kl", log_ratio.exp() - 1 - log_ratio, old, valid),
        **_head_means("debug/ratio", log_ratio.exp(), old, valid),
        **_head_means("debug/probability", old.log_probs.exp(), old, valid),
    }


def _layer_gradient_norms(network: nn.Module) -> dict[str, float]:
    gradients = ((name, weight.grad) for name, weight in network.named_parameters())
    return {f"debug/gradient/{name}": g.norm().item() for name, g in gradients if g is not None}


def _worst_transitions(buffer: RolloutBuffer, new: Choice) -> RatioExplosionDiagnostic:
    """Return the transitions whose log-probability the update changed most."""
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
