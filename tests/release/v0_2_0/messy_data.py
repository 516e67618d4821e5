"""A table and images that version 0.2.0 read and split otherwise than later ones do."""

from pathlib import Path

import numpy as np

TASKS = {
    "table": ("task=table", "task.path=messy.csv", "task.label=kind", "task.host.width=4"),
    "images": ("task=images", "task.path=copies.npz", "task.host.width=2"),
}


def write_data():
    """The table has copies, a row number, its label twice, zip codes, units, times and a total."""
    lines = [",row,x,zip,weight,at,day,words,code,kind"]
    for row in range(240):
        n = row % 150
        x, kind = n * 37 % 101 / 4, "abc"[n % 3]
        words = f"किताब {n % 7} n{n}"
        cells = f"{x},0{2134 + n % 4},{n % 9} kg,{n % 24}:{n % 60:02},2024-01-{1 + n % 28:02}"
        lines.append(f"{row},{row},{cells},{words},{n % 3},{kind}")
    lines.append(f",{sum(range(240))},,,,,,Total,,a")
    Path("messy.csv").write_text("\n".join(lines), "utf-8")
    pixels = (np.arange(100 * 64).reshape(100, 8, 8) * 7919 % 251).astype(np.uint8)
    np.savez("copies.npz", x=np.concatenate([pixels, pixels[:60]]), y=np.arange(160) % 2)
