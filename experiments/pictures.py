"""Draws a run's learning curve and its last sample episode, for the docs."""

import argparse
from pathlib import Path

from esper.nissa.event_log import read_events
from esper.nissa.figures import new_figure, to_png
from esper.nissa.timeline import draw_timeline
from esper.run_folder import read_result


def main(run: Path, out: Path) -> None:
    config, history = read_result(run)
    gains = [record.gain for record in history]
    figure = new_figure(8, 3)
    axes = figure.subplots()
    axes.plot(
        range(1, len(gains) + 1),
        gains,
        ".",
        color="#56b4e9",
        label=f"a round's {config.n_envs} hosts",
    )
    ends = range(10, len(gains) + 1)
    means = [sum(gains[end - 10 : end]) / 10 for end in ends]
    axes.plot(ends, means, color="#0072b2", linewidth=2, label="mean of the last 10 rounds")
    axes.axhline(0, color="grey", linestyle="--", label="the same hosts, ungrown")
    axes.set(xlabel="round", ylabel="validation gain (points)")
    axes.legend(frameon=False, fontsize=9)
    axes.grid(alpha=0.3)
    (out / "learning-curve.png").write_bytes(to_png(figure))

    *_, last = (line for _, line in read_events(run) if line["event"] == "timeline")
    episode = draw_timeline(last, f"One host's life, in round {last['round']}")
    (out / "episode.png").write_bytes(to_png(episode))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--out", type=Path, default=Path("docs/images"))
    main(**vars(parser.parse_args()))
