"""This module pickles objects for Ray, with large arrays set apart so that actors share them."""

import io
import math
import pickle
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch

from esper.errors import ConfigError

LARGE = 1 << 12  # elements


@dataclass(frozen=True)
class Shipment:
    """Carries a pickled object to Ray actors, with its large arrays apart so they can be shared."""

    pickled: bytes
    arrays: list[np.ndarray[Any, Any]]
    search_path: list[str]  # where the sender finds its plugins

    def open(self) -> Any:
        """Unpickle the object, without copying its large arrays."""
        sys.path += [folder for folder in self.search_path if folder not in sys.path]
        arrays = self.arrays

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, name: tuple[int, bool]) -> Any:
                number, is_tensor = name
                return torch.from_numpy(arrays[number]) if is_tensor else arrays[number]

        try:
            with warnings.catch_warnings():  # the arrays are read-only, and data is only read
                warnings.filterwarnings("ignore", "The given NumPy array is not writable")
                return Unpickler(io.BytesIO(self.pickled)).load()
        except ImportError as error:
            raise ConfigError(
                f"A Ray node cannot import your code: {error}. "
                "Install it on every node, or put it in the same folder on each."
            ) from None


def ship(value: object) -> Shipment:
    """Pickle a value for Ray, keeping its large tensors and arrays apart for zero-copy sharing."""
    arrays, shipped, numbers = [], [], dict[int, int]()

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, part: Any) -> tuple[int, bool] | None:
            if type(part) not in (torch.Tensor, np.ndarray) or math.prod(part.shape) < LARGE:
                return None
            if id(part) not in numbers:
                try:
                    arrays.append(np.ascontiguousarray(part))
                except (TypeError, RuntimeError):  # such as bfloat16, which NumPy lacks
                    return None
                numbers[id(part)] = len(arrays) - 1
                shipped.append(part)  # keep it alive, or another object could reuse its id
            return numbers[id(part)], isinstance(part, torch.Tensor)

    Pickler(file := io.BytesIO()).dump(value)
    return Shipment(file.getvalue(), arrays, [str(Path(folder).resolve()) for folder in sys.path])
