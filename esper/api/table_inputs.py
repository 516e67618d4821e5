"""Defines `esper.table_inputs`, which encodes rows for a model from `esper-grow task=table`."""

import os

import pandas as pd
from torch import Tensor

from esper.files import full_path, read_json
from esper.tasks.tables.columns import check_memory
from esper.tasks.tables.new_rows import read_new_rows
from esper.tasks.tables.quantities import Notation


def table_inputs(
    table: str | os.PathLike[str] | pd.DataFrame,
    inputs_json: str | os.PathLike[str],
    *,
    decimal: str | None = None,
    day_first: bool | None = None,
) -> Tensor:
    """Return a table's rows as an input tensor, encoded like the model's training data.

    Args:
        table: A CSV, TSV, Excel or Parquet file, or a DataFrame. Columns that the model does not
            read are ignored.
        inputs_json: The `inputs.json` that `esper-grow task=table` wrote beside the model.
        decimal: `"point"` or `"comma"`, for numbers such as 1.234 that the table leaves in doubt.
        day_first: Whether 01/02/2024 is in February; by default, as it was in training.

    Returns:
        The model's inputs, with a row for each of the table's, even one whose cells are all empty.
    """
    about = read_json(source := full_path(inputs_json), any_size=True)
    given = table if isinstance(table, pd.DataFrame) else full_path(table)
    rows = read_new_rows(given, about, source, Notation(decimal, day_first), "{}={}")
    check_memory(rows.columns, len(rows), "Give fewer rows at a time, or use esper-predict")
    return rows[:]
