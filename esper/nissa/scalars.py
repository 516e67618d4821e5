"""This module computes the metrics that are logged for each round (PPO iteration) of training."""

from collections import Counter
from collections.abc import Mapping
from statistics import fmean

from esper.leyline.events import RoundFinished, compute_factor
from esper.leyline.measures import Measure
from esper.leyline.stages import SeedStage

OBJECTIVE = "1_result/6_gain_of_last_rounds"  # each sink adds it, from the history that it keeps
_MILESTONES = {
    SeedStage.GERMINATED: "germinated",
    SeedStage.FOSSILIZED: "fossilized",
    SeedStage.PRUNED: "pruned",
}


def round_scalars(event: RoundFinished) -> dict[str, float]:
    """Return a PPO iteration's scalar metrics, keyed by their TensorBoard tags."""
    record = event.record
    measure = Measure(record.measure)
    twin = fmean(e.twin.validation.quality for e in event.episodes if e.twin.measure is measure)
    own, twins = measure.readings(record.quality), measure.readings(twin)
    first = next(iter(own))
    sections: dict[str, Mapping[str, float]] = {
        "1_result": {
            "1_gain": record.gain,
            f"2_{first}_over_twin": own[first] - twins[first],
            "3_params": record.params,
            "3_compute_over_twin": compute_factor([record]) or 1.0,
            **{f"4_{name}": value for name, value in own.items()},
            **{f"5_twin_{name}": value for name, value in twins.items()},
        },
        "2_ppo": {k: v for k, v in event.stats.items() if not k.startswith("debug/")},
        "3_reward": _rewards(event),
        "4_choices": _choices(event),
        "5_lifecycle": _lifecycle(event),
        "6_throughput": {
            "samples_a_second": record.train_samples / record.seconds,
            "seconds": record.seconds,
            "train_samples": record.train_samples,
            "train_flops": record.train_flops or 0.0,
        },
    }
    scalars = {f"{title}/{k}": v for title, values in sections.items() for k, v in values.items()}
    return scalars | {f"9_{k}": v for k, v in event.stats.items() if k.startswith("debug/")}


def _rewards(event: RoundFinished) -> dict[str, float]:
    """Return the mean reward per episode, in total and from each component."""
    parts = {name: fmean(sum(each[name]) for each in event.rewards) for name in event.rewards[0]}
    return {"total": sum(parts.values()), **parts}


def _choices(event: RoundFinished) -> dict[str, float]:
    """Return how often each action head chose each value, and the hosts' mean rungs."""
    actions = [step.decision.action.to_dict() for e in event.episodes for step in e.trace.steps]
    heads = Counter(head for action in actions for head in action)
    chosen = Counter(choice for action in actions for choice in action.items())
    shares = {f"{head}/{value}": count / heads[head] for (head, value), count in chosen.items()}
    traces = [e.trace for e in event.episodes if e.trace.states[0].signals.metrics.ladder]
    if traces:
        shares["rung/start"] = fmean(trace.start for trace in traces)
        shares["rung/end"] = fmean(trace.end for trace in traces)
    return shares


def _lifecycle(event: RoundFinished) -> dict[str, float]:
    """Count the modules added, kept for good and removed, and the weight rollbacks, per episode."""
    counts = Counter(dict.fromkeys([*_MILESTONES.values(), "rollbacks"], 0))
    for step in (step for episode in event.episodes for step in episode.trace.steps):
        counts["rollbacks"] += step.rolled_back
        for change in step.stage_changes:
            if name := _MILESTONES.get(change.after):
                counts.update(
                    [name, f"{name}/blueprint/{change.blueprint}", f"{name}/slot/{change.slot}"]
                )
    return {name: count / len(event.episodes) for name, count in counts.items()}
