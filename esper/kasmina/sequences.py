"""This module finds which positions of a sequence a model lets see which, by perturbing some."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from esper.kasmina.calls import features_of, map_tensors, parameter_names, tensors_in, with_features
from esper.kasmina.ownership import own_modules
from esper.kasmina.sight import CACHES, has_known_masks
from esper.kasmina.survey import Survey, probe
from esper.leyline.layouts import LAYOUTS, Layout

# These match the names of arguments that carry padding or a cache.
_PADDING = re.compile(r"pad|length|^(attention_)?mask$")
_CACHE = re.compile(r"cache|past|(start|input)_pos|offset|^(state|hx|hidden|mems|kv)s?$")
_ROUNDING = 1e-5  # of the largest change

Disturb = Callable[[Tensor], Tensor]


def is_causal(survey: Survey, name: str, layout: Layout) -> bool:
    """Tell whether a submodule's positions must not see later ones. If in doubt, they must not."""
    site, length = survey.host.get_submodule(name), layout.axes.find("L")
    if length >= 0:
        # Later layers decide it: do some of the model's answers not depend on the later half?
        later = _noise_at({length: slice(survey.outputs[name].shape[length] // 2, None)})
        last = survey.host.get_submodule(list(survey.outputs)[-1])  # for a model that gives a loss
        changes = _changes(survey, later, site, []) or _changes(survey, later, site, [last])
        return any(each.any() and not each[0].all() for each in changes)
    # A decoder reads all of its encoder, so only the submodule itself can tell. One example is
    # disturbed in all but its first token and one in its last, since either end may be padding.
    batch, tokens = map(layout.axes.index, "BT")
    but_first = _noise_at({batch: slice(0, 1), tokens: slice(1, None)})
    only_last = _noise_at({batch: slice(1, 2), tokens: slice(-1, None)})
    shape = survey.outputs[name].shape[:2]

    def disturb(h: Tensor) -> Tensor:
        return only_last(but_first(h)) if h.dim() == 3 and h.shape[:2] == shape else h

    (changed,) = _changes(survey, disturb, site, [site], at_input=True)
    by_token = changed.permute(layout.order).any(2)  # (B, T)
    return shape[tokens] == 1 or not (by_token[0, 0] or by_token[1, :-1].any())


def mixes_examples(survey: Survey) -> bool:
    """Tell whether a batch's examples affect each other, as if its batch axis were the sequence."""
    outputs = {n: p for n, p in survey.outputs.items() if "T" in LAYOUTS[p.layout or "2d"].axes}
    if not outputs:
        return False
    sites = list(map(survey.host.get_submodule, outputs))
    axes = [output.batch_axis for output in outputs.values()]
    if any(map(_are_features, tensors_in(survey.inputs))):
        noise = _noise_at({survey.batch_axis: slice(1, 2)})
        inputs = map_tensors(lambda x: noise(x) if _are_features(x) else x, survey.inputs)
        changes = _differences(
            _outputs(survey, sites), _outputs(replace(survey, inputs=inputs), sites)
        )
    else:  # token ids cannot be perturbed, but their embeddings can
        changes = _changes(survey, _noise_at({axes[0]: slice(1, 2)}), sites[0], sites)
    return any(each.select(axis, 2).any() for each, axis in zip(changes, axes, strict=True))


def hides_context(survey: Survey, name: str, layout: Layout) -> bool:
    """Tell whether the model may have padding or a cache that a seed on `name` cannot read."""
    modules, site = own_modules(survey.host).values(), survey.host.get_submodule(name)
    shown = parameter_names(site) if has_known_masks(site) and "T" in layout.axes else ()
    is_padded = (
        survey.has_masks
        or any(map(_PADDING.search, parameter_names(survey.host)))
        or any(getattr(module, "padding_idx", None) is not None for module in modules)
    )
    own = (module for module in modules if not type(module).__module__.startswith("torch."))
    is_cached = any(_CACHE.search(each) for module in own for each in parameter_names(module))
    is_cached |= any(_CACHE.search(each) for each in parameter_names(survey.host))
    sees_masks = "attention_mask" in shown or any(map(_is_torch_padding, shown))
    return (is_padded and not sees_masks) or (is_cached and not set(CACHES) & set(shown))


def _are_features(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dim() > 2


def _is_torch_padding(name: str) -> bool:
    return name.endswith("_key_padding_mask")


def _noise_at(where: dict[int, slice]) -> Disturb:
    def disturb(h: Tensor) -> Tensor:
        h = h.clone()
        part = h[tuple(where.get(axis, slice(None)) for axis in range(h.dim()))]
        noise = torch.randn(part.shape, generator=torch.Generator().manual_seed(0))
        part += noise.to(h) * (1 + h.abs().max())
        return h

    return disturb


def _changes(
    survey: Survey,
    disturb: Disturb,
    site: nn.Module,
    watched: list[nn.Module],
    at_input: bool = False,
) -> list[Tensor]:
    """Return masks of where the outputs of `watched` change when the site is perturbed."""

    def on_input(_site: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        key, h = (0, args[0]) if args else next(iter(kwargs.items()), (0, None))
        if not (isinstance(h, Tensor) and h.is_floating_point()):
            return None
        return ((disturb(h), *args[1:]), kwargs) if args else (args, kwargs | {key: disturb(h)})

    def on_output(_site: nn.Module, _args: Any, output: Any) -> Any:
        return with_features(output, disturb(features_of(output)))

    before = _outputs(survey, watched) if watched else [x for x in survey.answers if x.dim() > 1]
    with (
        site.register_forward_pre_hook(on_input, with_kwargs=True)
        if at_input
        else site.register_forward_hook(on_output)
    ):
        return _differences(before, _outputs(survey, watched))


def _differences(before: list[Tensor], after: list[Tensor]) -> list[Tensor]:
    changes = ((a - b).abs().nan_to_num() for a, b in zip(before, after, strict=True))
    return [change > _ROUNDING * change.max() for change in changes]


def _outputs(survey: Survey, watched: list[nn.Module]) -> list[Tensor]:
    """Return each watched submodule's features or, if none is watched, the model's outputs."""
    kept: dict[nn.Module, Tensor] = {}

    def keep(module: nn.Module, _args: Any, output: Any) -> None:
        kept[module] = features_of(output).clone()

    hooks = [each.register_forward_hook(keep) for each in watched]
    try:
        output = probe(survey.host, survey.inputs)
    finally:
        for hook in hooks:
            hook.remove()
    if not watched:
        return [each for each in tensors_in(output) if each.is_floating_point() and each.dim() > 1]
    return [kept[each] for each in watched]
