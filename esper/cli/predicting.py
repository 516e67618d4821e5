"""This module implements `esper-predict`: it runs an exported model, and writes its answers."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from esper.errors import ConfigError, EsperError, note, users_code
from esper.files import read_json, write_atomically
from esper.kasmina.calls import tensors_in
from esper.nissa.report.sheets import inert
from esper.tasks.images.new_images import read_new_images
from esper.tasks.tables.dates import MONTH
from esper.tasks.tables.new_rows import read_new_rows
from esper.tasks.tables.quantities import Notation

EXPORTS = "ungrown.pt2", "grown.pt2"  # the first is written only where it is the one to keep
ROWS_AT_ONCE = 4096
PLAIN_NUMBER = r"-?(?:0|[1-9]\d{0,10})(?:\.\d*[1-9])?"  # a spreadsheet shows it as it is written
CONVERTED = rf"(?i)(?=.*\d)(?:[\d\s.,:/()%$€£+-]|\de[-+]?\d|[ap]m$|{MONTH})+"  # to a number or date


def write_predictions(
    run: Path, source: Path, out: Path, decimal: str | None, day_first: bool | None
) -> None:
    """Write to `out` the prediction of a run's model for each row or image in `source`."""
    exports = [run / name for name in EXPORTS if (run / name).is_file()]
    if not (exports and (inputs_json := run / "inputs.json").is_file()):
        raise ConfigError(
            f"{run} has no grown.pt2 and inputs.json. Name a folder that esper-grow wrote "
            "for a table or for images."
        )
    if out.exists():
        raise EsperError(f"This would overwrite {out}. Choose another --out.")
    about = read_json(inputs_json, any_size=True)
    names: Sequence[Any]
    if "columns" in about:
        rows = read_new_rows(source, about, inputs_json, Notation(decimal, day_first), "--{}={}")
        key, names, label = "row", range(1, len(rows) + 1), about["label"]
        batches = (rows[n : n + ROWS_AT_ONCE] for n in range(0, len(rows), ROWS_AT_ONCE))
    elif "classes" in about:
        if decimal or day_first is not None:
            raise ConfigError("--decimal and --day-first are for tables.")
        key, label, (names, batches) = "image", about, read_new_images(source, about, inputs_json)
    else:
        raise ConfigError(f"The model in {run} was trained on neither a table nor images.")
    with users_code(f"Cannot open {exports[0]}", "Use the PyTorch release that wrote it."):
        model = torch.export.load(exports[0]).module()
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([key, "prediction", *["probability"] * ("classes" in label)])
    for name, answer in zip(names, _answers(model, batches, label), strict=True):
        writer.writerow([as_text(str(name)), *answer])
    write_atomically(out, text.getvalue().encode("utf-8-sig", "replace"))  # Excel needs the mark
    note(f"Wrote {len(names):,} predictions of {exports[0]} to {out}")


def as_text(label: str) -> str:
    """Put an apostrophe before a label that a spreadsheet would run or convert."""
    if re.fullmatch(PLAIN_NUMBER, label):
        return label
    return f"'{label}" if re.fullmatch(CONVERTED, label) else str(inert(label))


def _answers(
    model: nn.Module, batches: Iterable[Tensor], label: Mapping[str, Any]
) -> Iterator[tuple[str, ...]]:
    """Yield for each input its class and that class's probability, or else its quantity."""
    classes = list(map(as_text, label.get("classes", ())))
    for batch in batches:
        with torch.no_grad():
            outputs = next(iter(tensors_in(model(batch)))).double()
        if classes:
            chances, best = outputs.softmax(1).max(1)
            pairs = zip(best.tolist(), chances.tolist(), strict=True)
            yield from ((classes[number], f"{chance:.4f}") for number, chance in pairs)
        else:
            values = outputs.flatten() * label["std"] + label["mean"]
            yield from ((f"{value:.10g}",) for value in values.tolist())
