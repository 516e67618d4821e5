"""By itself, `from_pretrained` leaves out the seeds that `save_pretrained` wrote."""

import json
from collections.abc import Iterable, Mapping
from functools import cache, wraps
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, logging
from transformers.utils.hub import cached_file

from esper.errors import ConfigError
from esper.kasmina.loading import is_seed_key, load_state_dict
from esper.kasmina.ownership import NAME

_WHERE = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")


@cache
def teach_from_pretrained() -> None:
    plain = vars(PreTrainedModel)["from_pretrained"].__func__

    @wraps(plain)
    def from_pretrained(
        cls: type, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any
    ) -> Any:
        source, wants_info = pretrained_model_name_or_path, kwargs.pop("output_loading_info", False)
        model, info = plain(cls, source, *args, output_loading_info=True, **kwargs)
        if keys := set(filter(is_seed_key, info["unexpected_keys"])):
            saved = kwargs.get("state_dict") or _read_seeds(source, kwargs)
            load_state_dict(model, _renamed(saved, keys, model), strict=False)
            info["unexpected_keys"] = set(info["unexpected_keys"]) - keys
            logging.get_logger("transformers").warning(f"Esper has loaded the keys with {NAME}.")
        return (model, info) if wants_info else model

    PreTrainedModel.from_pretrained = classmethod(from_pretrained)  # type: ignore[assignment]


def _read_seeds(source: Any, options: Mapping[str, Any]) -> dict[str, Tensor]:
    where = {name: options[name] for name in _WHERE if name in options}

    def find(name: str) -> str | None:
        return cached_file(source, name, _raise_exceptions_for_missing_entries=False, **where)

    files = [find(SAFE_WEIGHTS_NAME)]
    if not files[0] and (index := find(SAFE_WEIGHTS_INDEX_NAME)):
        shards = json.loads(Path(index).read_bytes())["weight_map"]
        files = [find(name) for name in {shards[key] for key in filter(is_seed_key, shards)}]
    if options.get("variant") or not all(files):
        raise ConfigError(
            f"{source} has seeds, but not in {SAFE_WEIGHTS_NAME}. "
            "Load its weights with esper.load_state_dict(model, state_dict)."
        )
    seeds: dict[str, Tensor] = {}
    for path in filter(None, files):
        with safe_open(path, "pt") as file:
            seeds |= {key: file.get_tensor(key) for key in filter(is_seed_key, file.keys())}
    return seeds


def _renamed(
    saved: Mapping[str, Tensor], keys: Iterable[str], model: PreTrainedModel
) -> dict[str, Tensor]:
    """A file may use older names for the host's submodules, and may have had another head."""
    by_ending = {key.partition(NAME)[2]: value for key, value in saved.items()}
    children, base = dict(model.named_children()), f"{model.base_model_prefix}."
    renamed = {}
    for key in keys:
        fits = key.partition(".")[0] in children
        name = key if fits else key.removeprefix(base) if key.startswith(base) else base + key
        renamed[name] = saved[key] if key in saved else by_ending[key.partition(NAME)[2]]
    return renamed
