"""Figures and phrases that more than one view shows."""

from collections import Counter
from collections.abc import Sequence

from esper.leyline.traces import PairedEpisode


def what_was_grown(episodes: Sequence[PairedEpisode], most: int = 3) -> str:
    """The commonest seeds in the final models, such as `norm@early ×5, conv_light@late ×3`."""
    seeds = Counter(f"{r.blueprint}@{r.slot}" for e in episodes for r in e.trace.grown)
    phrases = [f"{seed} ×{count}" for seed, count in seeds.most_common(most)]
    if others := sum(count for _, count in seeds.most_common()[most:]):
        phrases.append(f"{others} more")
    return ", ".join(phrases) or "nothing"
