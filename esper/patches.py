"""This module holds Esper's monkey patches of other libraries, and a call-stack helper.

Each change is made when it is first needed, and does the work of a hook that the library lacks.
docs/stacks.md lists them for users.
"""

import inspect
import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.optim.swa_utils import AveragedModel
from torch.utils.hooks import RemovableHandle

# Transformers refuses a model whose config has this in place of a file name, and quotes it.
WEIGHTS_SETTING = "transformers_weights"
NEEDS_ESPER = (
    "This model has layers that Esper added. Install esper-morph, and then run "
    "`import esper.integrations.transformers` before you load it."
)

_optimizer_hooks: list[RemovableHandle] = []


@contextmanager
def replacing(owner: object, method: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Replace one object's method inside a `with` block, and then put back what it had."""
    attributes = vars(owner)
    own = {method: attributes[method]} if method in attributes else {}
    attributes[method] = replacement
    try:
        yield
    finally:
        if attributes.get(method) is replacement:  # or else the user has replaced it since
            del attributes[method]
            attributes.update(own)


def wrapping(
    owner: object, method: str, wrapper: Callable[..., Any]
) -> AbstractContextManager[None]:
    """Route one object's method through `wrapper`, whose first argument is the method as it was."""
    return replacing(owner, method, partial(wrapper, getattr(owner, method)))


def hook_all_optimizers(before: Callable[..., None], after: Callable[..., None]) -> None:
    """Register global hooks that run before and after every PyTorch optimizer's step."""
    if not _optimizer_hooks:
        _optimizer_hooks.append(register_optimizer_step_pre_hook(before))
        _optimizer_hooks.append(register_optimizer_step_post_hook(after))


def unhook_all_optimizers() -> None:
    """Remove the global hooks that Esper put around every optimizer's step."""
    while _optimizer_hooks:
        _optimizer_hooks.pop().remove()


@cache
def patch_averaged_model(before_update: Callable[[AveragedModel, nn.Module], None]) -> None:
    """Patch PyTorch's `AveragedModel` to call `before_update` before each averaging update."""
    original = AveragedModel.update_parameters

    @wraps(original)
    def update_parameters(average: AveragedModel, model: nn.Module) -> None:
        before_update(average, model)
        original(average, model)

    AveragedModel.update_parameters = update_parameters  # type: ignore[assignment]


@cache
def patch_load_state_dict(kind: type[nn.Module], before_load: Callable[..., None]) -> None:
    """Patch a class of modules to call `before_load` with a module and the state that it loads."""

    @wraps(kind.load_state_dict)
    def load_state_dict(module: nn.Module, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        before_load(module, state_dict)
        # The next class in the module's own order may be one of the user's.
        return super(kind, module).load_state_dict(state_dict, *args, **kwargs)  # type: ignore[misc]

    kind.load_state_dict = load_state_dict  # type: ignore[assignment]


@cache
def patch_save_pretrained(needs_esper: Callable[[nn.Module], bool]) -> None:
    """Patch Transformers' `save_pretrained` to mark the config of a model that `needs_esper`.

    The mark is added as the config is written, since the same call may go on to upload it.
    """
    from transformers import PreTrainedConfig, PreTrainedModel  # an extra

    save, write = PreTrainedModel.save_pretrained, PreTrainedConfig.to_json_file
    is_marking = ContextVar("is_marking", default=False)

    @wraps(save)
    def save_pretrained(model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        token = is_marking.set(needs_esper(model))
        try:
            return save(model, *args, **kwargs)
        finally:
            is_marking.reset(token)

    @wraps(write)
    def to_json_file(config: PreTrainedConfig, json_file_path: Any, use_diff: bool = True) -> None:
        write(config, json_file_path, use_diff)
        if is_marking.get():
            settings = json.loads(Path(json_file_path).read_bytes())
            for part in _configs_in(settings):
                part[WEIGHTS_SETTING] = NEEDS_ESPER
            Path(json_file_path).write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")

    PreTrainedModel.save_pretrained = save_pretrained  # type: ignore[assignment]
    PreTrainedConfig.to_json_file = to_json_file  # type: ignore[assignment]


def _configs_in(settings: dict[str, Any]) -> list[dict[str, Any]]:
    """Return a model's settings, and those of its parts that can be loaded alone."""
    parts = (each for each in settings.values() if isinstance(each, dict) and "model_type" in each)
    return [settings, *(each for part in parts for each in _configs_in(part))]


@cache
def patch_from_pretrained(after_load: Callable[..., None]) -> None:
    """Patch Transformers' `from_pretrained` to open marked models, and to call `after_load`."""
    from transformers import PreTrainedConfig, PreTrainedModel  # an extra

    original = vars(PreTrainedModel)["from_pretrained"].__func__
    build = vars(PreTrainedConfig)["from_dict"].__func__

    @wraps(build)
    def from_dict(cls: type, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        for part in _configs_in(config_dict):
            if "import esper" in str(part.get(WEIGHTS_SETTING)):
                del part[WEIGHTS_SETTING]
        return build(cls, config_dict, **kwargs)

    @wraps(original)
    def from_pretrained(
        cls: type, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any
    ) -> Any:
        source, wants_info = pretrained_model_name_or_path, kwargs.pop("output_loading_info", False)
        model, info = original(cls, source, *args, output_loading_info=True, **kwargs)
        after_load(model, info, source, kwargs)
        return (model, info) if wants_info else model

    PreTrainedModel.from_pretrained = classmethod(from_pretrained)  # type: ignore[assignment]
    PreTrainedConfig.from_dict = classmethod(from_dict)  # type: ignore[assignment, arg-type]


def make_compiler_see_hooks() -> None:
    """Make `torch.compile` recompile a module that gains a hook, so that added modules are run."""
    if torch._dynamo.config.skip_nnmodule_hook_guards:
        torch._dynamo.config.skip_nnmodule_hook_guards = False
        torch.compiler.reset()


def allow_recompilations(count: int) -> None:
    """Let `torch.compile` keep at least `count` graphs for one function."""
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, count)


def callers_locals(kind: type, method: str | None = None) -> dict[str, Any]:
    """Return the local variables of the nearest caller that is a method of `kind`, if any is."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if method in (None, frame.f_code.co_name) and isinstance(frame.f_locals.get("self"), kind):
            return dict(frame.f_locals)
    return {}
