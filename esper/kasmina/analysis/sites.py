"""This module chooses the layers (slots) after which modules can be added, and which kinds."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from esper.errors import ConfigError, users_code
from esper.kasmina.analysis.survey import (
    BATCH,
    EXAMPLE_FAILS,
    Survey,
    probe,
    short_example,
    survey_of,
    unused_among,
)
from esper.kasmina.calls import (
    Inputs,
    features_of,
    lists_of_examples,
    map_tensors,
    parameter_names,
    tensors_in,
    with_features,
)
from esper.kasmina.hosts.attention import CACHES, has_known_masks
from esper.kasmina.seeds.ownership import own_modules
from esper.kasmina.seeds.registry import (
    BUILT_IN,
    BlueprintRegistry,
    blueprints_for,
    mixing_blueprints,
)
from esper.leyline.layouts import LAYOUTS, Layout
from esper.leyline.slots import SLOT_ORDER, Sites, SlotSite

# These are names or patterns of submodules. A layout follows a colon, or is a mapping's value.
SlotNames = str | Sequence[str] | Mapping[str, str | None]
PREFERRED = ("cnn", "transformer")  # these get the slots in a model with several topologies
UNUSED = (
    "returns features that the model never uses. Of a recurrent layer, a seed changes the outputs "
    "and not the last state, so read the last output instead"
)
# These match the names of arguments that carry padding or a cache.
_PADDING = re.compile(r"pad|length|^(attention_)?mask$")
_CACHE = re.compile(r"cache|past|(start|input)_pos|offset|^(state|hx|hidden|mems|kv)s?$")
_ROUNDING = 1e-5  # of the largest change

Disturb = Callable[[Tensor], Tensor]


def find_sites(host: nn.Module, example: Inputs, names: SlotNames | None = None) -> Sites:
    """Return the layers after which new modules may be added, and the kinds forbidden at each.

    Up to three slots take the last of the names early, mid and late, in the order in which they
    run. More are named after their submodules.
    """
    with users_code(*EXAMPLE_FAILS):
        survey = _survey(host, short := short_example(host, example))
        layouts = (LAYOUTS[each.layout] for each in survey.outputs.values() if each.layout)
        if short is not example and any("L" in each.axes for each in layouts):
            survey = _survey(host, example)  # pooling may leave too little of a short one
    chosen = _choose(survey, names)
    slots = SLOT_ORDER[-len(chosen) :] if len(chosen) <= len(SLOT_ORDER) else chosen
    found = {name: survey.outputs[name].layout for name, given in chosen.items() if not given}
    causal = causal_among(survey, {name: LAYOUTS[each] for name, each in found.items() if each})
    sites = {
        slot: _site(survey, name, given or f"{found[name]}{'_causal' * (name in causal)}")
        for slot, (name, given) in zip(slots, chosen.items(), strict=True)
    }
    return _with_bars(survey, sites)


def _survey(host: nn.Module, example: Inputs) -> Survey:
    """Run a model to find its layers' output shapes, and whether its batch axis is 0 or 1."""
    if not mixes_examples(survey := survey_of(host, example)):
        return survey
    with suppress(Exception):  # the model's own code, on inputs that it may not take
        if not mixes_examples(second := survey_of(host, example, batch_axis=1)):
            return second
    return replace(survey, is_entangled=True)


def _choose(survey: Survey, names: SlotNames | None) -> dict[str, str | None]:
    """Choose the submodules to attach new modules to, skipping any whose output is unused."""
    chosen = dict.fromkeys(_pick(survey)) if names is None else _named(survey, names)
    if not (unused := dict.fromkeys(unused_among(survey, chosen), UNUSED)):
        return chosen
    outputs = {name: output for name, output in survey.outputs.items() if name not in unused}
    return _choose(replace(survey, outputs=outputs, unusable=survey.unusable | unused), names)


def _site(survey: Survey, name: str, layout: str) -> SlotSite:
    return SlotSite(name, survey.outputs[name].shape[LAYOUTS[layout].axes.index("C")], layout)


def _with_bars(survey: Survey, sites: Sites) -> Sites:
    """Return the sites, each with the kinds of module that may not be added there."""
    blueprints, context = list(blueprints_for(sites)), _context_of(survey)
    has_maps = any(len(LAYOUTS[site.layout].axes) > 3 for site in sites.values())
    is_ordered = has_maps and _predicts_pixels_in_order(survey)

    def barred(site: SlotSite) -> tuple[str, ...]:
        legal, layout = set(BlueprintRegistry.blueprints(site.topology)), LAYOUTS[site.layout]
        module = survey.host.get_submodule(site.submodule)
        if layout.is_sequence and (survey.is_entangled or context - _shown_to(module, layout)):
            legal -= mixing_blueprints(site.topology)
        if is_ordered and len(layout.axes) > 3:  # the others would show a pixel later ones
            legal -= BUILT_IN[site.topology].keys() - {"conv_small"}
        return tuple(name for name in blueprints if name not in legal)

    return {slot: replace(site, barred=barred(site)) for slot, site in sites.items()}


def _named(survey: Survey, names: SlotNames) -> dict[str, str | None]:
    """Return the layers that the user named, in running order, each with any axis order given."""
    if isinstance(names, Mapping):
        given = list(names.items())
    else:
        parts = (name.partition(":") for name in ([names] if isinstance(names, str) else names))
        given = [(name, layout or None) for name, _, layout in parts]
    if not given or len(dict(given)) < len(given):
        raise _refusal(survey, f"slots must name one submodule or more, each once; got {names}")
    chosen: dict[str, str | None] = {}
    submodules = own_modules(survey.host)
    for pattern, layout in given:
        found = _matches(survey, submodules, str(pattern))
        chosen |= {name: layout or chosen.get(name) for name in found}
    for name, layout in chosen.items():
        _check(survey, name, layout)
    return {name: chosen[name] for name in survey.outputs if name in chosen}


def _matches(survey: Survey, submodules: Collection[str], pattern: str) -> list[str]:
    """Return the submodules that match a name, in which `*` is any text without a dot."""
    if pattern and pattern in submodules:
        return [pattern]
    matches = re.compile("[^.]*".join(map(re.escape, pattern.split("*")))).fullmatch
    if not (found := [name for name in submodules if name and matches(name)]):
        raise _refusal(survey, f"The model has no submodule {pattern!r}")
    return [name for name in found if name in survey.outputs] or found


def _check(survey: Survey, name: str, layout: str | None) -> None:
    if name not in survey.outputs:
        reason = survey.unusable.get(name, "is never called in a forward pass")
        raise _refusal(survey, f"The submodule {name!r} {reason}")
    output = survey.outputs[name]
    fitting = [
        each
        for each, known in LAYOUTS.items()
        if (len(known.axes), known.axes.index("B")) == (len(output.shape), output.batch_axis)
    ]
    about = f"The submodule {name!r} returns the shape {output.shape} for a batch of {BATCH}"
    if not fitting:
        raise _refusal(survey, f"{about}, which is no layout")
    if (layout or output.layout) not in fitting:
        fault = f"which is not {layout!r}" if layout else "and nothing shows where its channels are"
        raise ConfigError(
            f"{about}, {fault}. Name its layout, one of {', '.join(fitting)}, "
            f'as in slots=["{name}:{fitting[0]}"].'
        )


def _pick(survey: Survey) -> list[str]:
    """Return up to three layers (early, middle and late) after which to add modules by default."""
    outputs = {name: output for name, output in survey.outputs.items() if output.layout}
    if not outputs:
        for name in (*survey.outputs, *survey.unusable):
            _check(survey, name, None)
        raise _refusal(survey, "The model calls no submodule. Put its layers in an nn.Sequential")
    layouts = {name: LAYOUTS[output.layout or ""] for name, output in outputs.items()}
    # Leave out the raw input, and the logits after the last layer.
    names = [name for name in outputs if 0 < outputs[name].layers_before < survey.layers]
    names = names or list(outputs)
    counts = Counter(layouts[name].topology for name in names)
    topology = max(counts, key=lambda each: (each in PREFERRED, each != "mlp", counts[each]))
    names = [name for name in names if layouts[name].topology == topology]
    names = [
        name for name in names if _has_extent(outputs[name].shape, layouts[name].axes)
    ] or names
    for nesting in range(max(name.count(".") for name in names) + 1):
        stages: dict[int, str] = {}
        for name in names:
            # A layer's stage ends after its activation; a block's, before any final norm.
            earlier = stages.get(outputs[name].layers_before)
            is_end = topology != "transformer" or not earlier or _is_block_around(name, earlier)
            if is_end and name.count(".") <= nesting:
                stages[outputs[name].layers_before] = name
        if len(stages) >= len(SLOT_ORDER):
            break
    names = list(stages.values())
    return list(dict.fromkeys([names[0], names[len(names) // 2], names[-1]]))


def _is_block_around(name: str, part: str) -> bool:
    """Tell whether `name` is a numbered block, such as `layers.3`, that contains `part`."""
    return name[-1].isdigit() and part.startswith(f"{name}.")


def _has_extent(shape: tuple[int, ...], axes: str) -> bool:
    """Tell whether features have more than one pixel or token."""
    return any(size > 1 for size, axis in zip(shape, axes, strict=True) if axis not in "BC")


def _refusal(survey: Survey, problem: str) -> ConfigError:
    return ConfigError(f"{problem}. The usable names are: {', '.join(survey.outputs) or 'none'}.")


def causal_among(survey: Survey, layouts: Mapping[str, Layout]) -> set[str]:
    """Return the submodules after which a new module must be causal, reading no later position.

    If in doubt, it must be.
    """
    sequences = {name: layout for name, layout in layouts.items() if layout.is_sequence}
    maps = {name: each.axes.index("L") for name, each in sequences.items() if "L" in each.axes}
    causal = {name for name, axis in maps.items() if _hides_later_half(survey, name, axis)}
    # A decoder reads all of its encoder, so only a submodule of tokens itself can tell.
    tokens = {name: layout for name, layout in sequences.items() if name not in maps}
    noises = {name: _noise_in_later_tokens(survey, name, each) for name, each in tokens.items()}
    for name, changed in _own_changes(survey, noises).items():
        by_token = changed.permute(tokens[name].order).any(2)  # (B, T)
        if by_token.size(1) == 1 or not (by_token[0, 0] or by_token[1, :-1].any()):
            causal.add(name)
    return causal


def _hides_later_half(survey: Survey, name: str, axis: int) -> bool:
    """Tell whether some of a model's answers do not depend on the later half of a 1-D map."""
    site = survey.host.get_submodule(name)
    later = _noise_at({axis: slice(survey.outputs[name].shape[axis] // 2, None)})
    last = survey.host.get_submodule(next(reversed(survey.outputs)))  # if the model gives a loss
    changes = _changes(survey, later, site, []) or _changes(survey, later, site, [last])
    return any(each.any() and not each[0].all() for each in changes)


def _predicts_pixels_in_order(survey: Survey) -> bool:
    """Tell whether a change to a 2-D or 3-D map reaches only later rows, columns or frames.

    That is so in a PixelCNN, and in a causal model of video. Two examples are changed at
    neighbouring positions, since pooling alone can carry a change one way.
    """
    maps = (name for name, each in survey.outputs.items() if each.layout and len(each.shape) > 3)
    if (name := next(maps, None)) is None:
        return False
    first = survey.outputs[name]
    axes = [n for n, axis in enumerate(LAYOUTS[first.layout or ""].axes) if axis not in "BC"]
    extent = tuple(first.shape[axis] for axis in axes)
    if min(extent) < 4 or all(each.shape[-len(axes) :] != extent for each in survey.answers):
        return False
    middles = torch.tensor(extent) // 2 - torch.arange(2)[:, None]  # by example

    def noise(example: int) -> Disturb:
        place = zip((0, *axes), (example, *middles[example].tolist()), strict=True)
        return _noise_at({axis: slice(at, at + 1) for axis, at in place})

    site = survey.host.get_submodule(name)
    for changed in _changes(survey, lambda h: noise(1)(noise(0)(h)), site, []):
        if changed.shape[-len(axes) :] == extent and len(changed) == BATCH:
            places = changed[:2].nonzero().cpu()
            offsets = places[:, -len(axes) :] - middles[places[:, 0]]
            if ((offsets >= 0).all(0) & (offsets > 0).any(0)).any():
                return True
    return False


def _noise_in_later_tokens(survey: Survey, name: str, layout: Layout) -> Disturb:
    """Return noise for all but the first token of one example, and for the last of another.

    It takes two, since either end may be padding.
    """
    batch, tokens = map(layout.axes.index, "BT")
    but_first = _noise_at({batch: slice(0, 1), tokens: slice(1, None)})
    only_last = _noise_at({batch: slice(1, 2), tokens: slice(-1, None)})
    shape = survey.outputs[name].shape[:2]
    return lambda h: only_last(but_first(h)) if h.dim() == 3 and h.shape[:2] == shape else h


def mixes_examples(survey: Survey) -> bool:
    """Tell whether, in a sequence model, changing one example of a batch affects the others."""
    outputs = {n: p for n, p in survey.outputs.items() if "T" in LAYOUTS[p.layout or "2d"].axes}
    if not outputs:
        return False
    sites = list(map(survey.host.get_submodule, outputs))
    axes = [output.batch_axis for output in outputs.values()]
    if any(map(_are_features, tensors_in(survey.inputs))) and not lists_of_examples(survey.inputs):
        noise = _noise_at({survey.batch_axis: slice(1, 2)})
        inputs = map_tensors(lambda x: noise(x) if _are_features(x) else x, survey.inputs)
        changes = _differences(
            _outputs(survey, sites), _outputs(replace(survey, inputs=inputs), sites)
        )
    else:  # token ids cannot be perturbed, but their embeddings can
        changes = _changes(survey, _noise_at({axes[0]: slice(1, 2)}), sites[0], sites)
    return any(each.select(axis, 2).any() for each, axis in zip(changes, axes, strict=True))


def _context_of(survey: Survey) -> set[str]:
    """Return which of "padding" and "cache" a model shows signs of using."""
    modules, arguments = own_modules(survey.host).values(), parameter_names(survey.host)
    is_padded = (
        survey.has_masks
        or any(map(_PADDING.search, arguments))
        or any(getattr(module, "padding_idx", None) is not None for module in modules)
    )
    own = (module for module in modules if not type(module).__module__.startswith("torch."))
    is_cached = any(map(_CACHE.search, chain(arguments, *map(parameter_names, own))))
    return {name for name, used in (("padding", is_padded), ("cache", is_cached)) if used}


def _shown_to(site: nn.Module, layout: Layout) -> set[str]:
    """Return which of "padding" and "cache" a module that is added after `site` could follow."""
    shown = parameter_names(site) if has_known_masks(site) and "T" in layout.axes else ()
    sees_masks = "attention_mask" in shown or any(map(_is_torch_padding, shown))
    sees_cache = not set(CACHES).isdisjoint(shown)
    return {name for name, seen in (("padding", sees_masks), ("cache", sees_cache)) if seen}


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
    survey: Survey, disturb: Disturb, site: nn.Module, watched: list[nn.Module]
) -> list[Tensor]:
    """Add noise to a submodule's output, and return masks of where the watched outputs change."""

    def on_output(_site: nn.Module, _args: Any, output: Any) -> Any:
        return with_features(output, disturb(features_of(output)))

    before = _outputs(survey, watched) if watched else [x for x in survey.answers if x.dim() > 1]
    with site.register_forward_hook(on_output):
        return _differences(before, _outputs(survey, watched))


def _own_changes(survey: Survey, noises: Mapping[str, Disturb]) -> dict[str, Tensor]:
    """Add noise to submodules' inputs, and return a mask of where each one's own output changes.

    Each passes on the output that it gave without noise, so one pass serves all the submodules
    that do not run inside each other.
    """
    depths: dict[str, int] = {}
    clean: dict[str, list[Tensor]] = {}
    changes: dict[str, Tensor] = {}

    def enter(name: str, *_: Any) -> None:
        depths[name] = len(depths) - len(clean)

    def keep(name: str, _site: nn.Module, _args: Any, output: Any) -> None:
        clean[name] = [each.clone() for each in tensors_in(output)]

    def disturb(name: str, _site: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        key, h = (0, args[0]) if args else next(iter(kwargs.items()), (0, None))
        if not (isinstance(h, Tensor) and h.is_floating_point()):
            return None
        h = noises[name](h)
        return ((h, *args[1:]), kwargs) if args else (args, kwargs | {key: h})

    def compare(name: str, _site: nn.Module, _args: Any, output: Any) -> Any:
        before = iter(clean[name])
        restored = map_tensors(lambda _: next(before), output)
        (changes[name],) = _differences([features_of(restored)], [features_of(output)])
        return restored

    def run(names: Collection[str], before: Callable[..., Any], after: Callable[..., Any]) -> None:
        with ExitStack() as hooks:
            for name in names:
                site, first = survey.host.get_submodule(name), partial(before, name)
                hooks.enter_context(site.register_forward_pre_hook(first, with_kwargs=True))
                hooks.enter_context(site.register_forward_hook(partial(after, name)))
            probe(survey.host, survey.inputs)

    if noises:
        run(noises, enter, keep)
    for depth in set(depths.values()):
        run([name for name in noises if depths[name] == depth], disturb, compare)
    return changes


def _differences(before: list[Tensor], after: list[Tensor]) -> list[Tensor]:
    changes = ((a - b).abs().nan_to_num() for a, b in zip(before, after, strict=True))
    return [change > _ROUNDING * change.max() for change in changes]


def _outputs(survey: Survey, watched: list[nn.Module]) -> list[Tensor]:
    """Run the model, and return the `watched` layers' outputs, or its own if none is given."""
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
