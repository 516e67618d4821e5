"""This module defines the settings for evaluating a policy and for using one to grow a model."""

from dataclasses import dataclass, field
from typing import Any

from esper.config.policy import HeuristicConfig
from esper.config.schema import Settings, setting
from esper.config.sections import (
    BlueprintsConfig,
    CallbacksConfig,
    HardwareConfig,
    budget_setting,
    kernels_setting,
)
from esper.config.task import TaskConfig

TRUST = "Classes of your own that stored settings may run, such as my.module.Net."
PRECISIONS = {"32": None, "bf16-mixed": "bfloat16", "16-mixed": "float16"}  # to torch dtypes


@dataclass
class EvalConfig(Settings):
    """These settings say which run's policy `esper-eval` scores, and on which task and hardware."""

    run: str | None = setting(None, "The folder of the run whose policy is judged.", path=True)
    episodes: int = setting(30, "Fresh hosts that every policy grows.", within=(2, 10_000))
    seed: int = setting(
        0,
        "The random seed of those hosts, which never include a training host.",
        within=(0, 2**32 - 1),
    )
    deterministic: bool = setting(True, "Take the likeliest actions, and do not sample.")
    recipe: str | None = setting(None, "A recipe to compare; null searches for one.", path=True)
    task: TaskConfig = field(default_factory=TaskConfig)
    heuristic: HeuristicConfig = field(default_factory=HeuristicConfig)
    hardware: HardwareConfig = field(default_factory=HardwareConfig)
    budget: str | None = budget_setting(None)
    tuning_hosts: int = setting(
        6,
        "Hosts on which the heuristic and the seeds of recipes are tuned. With 0 nothing is tuned, "
        "and there is no oracle.",
        within=(0, 10_000),
    )


@dataclass
class GrowConfig(Settings):
    """These settings say how one model is trained while a fixed policy adds modules to it."""

    policy: str = setting(
        "pretrained",
        "pretrained, heuristic, random, never, a recipe or a run's folder.",
    )
    episode_length: int = setting(
        25, "The number of steps, each with one decision by the policy.", within=(1, 10_000)
    )
    epochs: float | None = setting(
        None,
        "The budget: what that many passes cost the ungrown model. If no length is given, it is "
        "three epochs or 800 batches, whichever is more.",
        within=(1e-6, 1e6),
    )
    minutes: float | None = setting(
        None, "The budget as wall time, with set-up and validation.", within=(1e-3, 1e6)
    )
    schedule: str | None = setting(
        None,
        "A function, as my.module.cosine, from the share of the budget that is spent to a factor "
        "on the learning rate; null warms up, holds, and decays to 0.",
    )
    precision: str = setting("32", "The precision of the forward pass.", choices=tuple(PRECISIONS))
    clip_grad_norm: float | None = setting(
        None, "The largest norm that the gradient may have.", within=(1e-12, 1e12)
    )
    restore_best: bool = setting(True, "End with the weights that validated best, not the last.")
    seed: int = setting(0, "The random seed.", within=(0, 2**32 - 1))
    max_params: int | None = setting(
        None, "The most parameters that the grown model may have.", within=(1, 10**13)
    )
    out: str | None = setting(
        None, "The folder to write to; null is a new one under outputs/.", path=True
    )
    device: str | None = setting(None, "Where to train; null is a GPU if there is one.")
    task: TaskConfig = field(default_factory=TaskConfig)
    trust: list[str] = setting([], TRUST, may_be_empty=True)
    deterministic: bool = setting(True, "On a GPU, use only deterministic kernels.")
    budget: str = budget_setting("compute")
    max_flops: float | None = setting(
        None, "The most FLOPs that the grown model may take for one example.", within=(1, 1e18)
    )
    compare: int | bool = setting(
        True,
        "Also train the ungrown twin for the same compute. A number runs that many pairs.",
        within=(0, 1000),
    )
    callbacks: CallbacksConfig = field(default_factory=CallbacksConfig)
    blueprints: BlueprintsConfig = field(default_factory=BlueprintsConfig)
    policy_kwargs: dict[str, Any] = setting(
        {}, "Keyword arguments for a policy of your own; also spelled policy.kwargs."
    )
    start_small: bool = setting(
        True, "Let the policy start with a part of an untrained model, and wake more as it pays."
    )
    add_modules: bool = setting(True, "Let the policy add modules (seeds) to the whole model.")
    kernels: str = kernels_setting()
