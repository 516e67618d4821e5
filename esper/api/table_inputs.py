"""Defines `esper.table_inputs`, which encodes rows for a model from `esper-grow task=table`."""

import os

from torch import Tensor

from esper.errors import ConfigError
from esper.files import check_format, full_path, read_json
from esper.tasks.tables.columns import Numbers, Text, encode
from esper.tasks.tables.reading import read_table
from esper.tasks.tables.task import INPUTS_FORMAT


def table_inputs(table: str | os.PathLike[str], inputs_json: str | os.PathLike[str]) -> Tensor:
    """Return a table file's rows as an input tensor, encoded like the model's training data.

    Args:
        table: A CSV, TSV or Parquet file. Columns that the model does not read are ignored.
        inputs_json: The `inputs.json` that `esper-grow task=table` wrote beside the model.

    Returns:
        The model's inputs, with a row for each of the table's that is not blank.
    """
    about = read_json(source := full_path(inputs_json))
    if not (isinstance(about, dict) and "columns" in about):
        raise ConfigError(f"{source} is not the inputs.json of a model that trained on a table.")
    check_format(about.get("format"), INPUTS_FORMAT, source)
    columns = [Text(**each) if "values" in each else Numbers(**each) for each in about["columns"]]
    cells = read_table(path := full_path(table))
    if absent := [column.name for column in columns if column.name not in cells]:
        raise ConfigError(f"{path} has no column {absent[0]!r}, which the model reads.")
    return encode(columns, cells)
