"""One model's growth as a notebook shows it."""

from base64 import b64encode
from collections.abc import Sequence
from html import escape

from esper.leyline.growth import StepRecord
from esper.nissa.figures import to_png
from esper.nissa.growth import compute_spent, what_happened
from esper.nissa.timeline import Timeline, draw_timeline


def growth_html(
    history: Sequence[StepRecord], best_step: int | None, timeline: Timeline, verdict: str
) -> str:
    if not history:
        return "<p>No step is over yet.</p>"
    last, best = history[-1], history[best_step or 0]
    seeds = ", ".join(f"{s['blueprint']}@{slot}" for slot, s in best.seeds.items() if s["alpha"])
    outcome = f"Grew {seeds or 'nothing'}, and has {best.params:,} parameters."
    lines = (
        f"{outcome} {compute_spent(last.train_flops or 0, last.twin_flops or 0)}",
        *verdict.splitlines(),
    )
    picture = b64encode(to_png(draw_timeline(timeline, ""))).decode()
    decisions = "".join(
        f"<li>{escape(f'step {record.step + 1}: {happened}: {record.reason}')}</li>"
        for record in history
        if (happened := what_happened(record))
    )
    return (
        "".join(f"<p>{escape(line)}</p>" for line in lines if line)
        + f'<img alt="Seeds and validation scores by step" src="data:image/png;base64,{picture}">'
        + (decisions and f"<details><summary>Decisions</summary><ul>{decisions}</ul></details>")
    )
