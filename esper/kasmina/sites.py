"""This module chooses a model's slots: those that are named, or an early, a mid and a late one."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from torch import nn

from esper.errors import ConfigError, users_code
from esper.kasmina.calls import Inputs
from esper.kasmina.ownership import own_modules
from esper.kasmina.registry import BlueprintRegistry, blueprints_for, mixing_blueprints
from esper.kasmina.sequences import hides_context, is_causal, mixes_examples
from esper.kasmina.survey import BATCH, Survey, is_used, survey_of
from esper.leyline.layouts import LAYOUTS
from esper.leyline.slots import SLOT_ORDER, Sites, SlotSite

# These are names or patterns of submodules. A layout follows a colon, or is a mapping's value.
SlotNames = str | Sequence[str] | Mapping[str, str | None]
PREFERRED = ("cnn", "transformer")  # these get the slots in a model with several topologies
UNUSED = (
    "returns features that the model never uses. Of a recurrent layer, a seed changes the outputs "
    "and not the last state, so read the last output instead"
)


def find_sites(host: nn.Module, example: Inputs, names: SlotNames | None = None) -> Sites:
    """Return the slots of a model, each with its submodule, layout and barred blueprints.

    Up to three slots take the last of the names early, mid and late, in the order in which they
    run. More are named after their submodules.
    """
    with users_code("The model fails on the example", "Give its inputs alone, batch first."):
        survey = _survey(host, example)
    chosen = _choose(survey, names)
    slots = SLOT_ORDER[-len(chosen) :] if len(chosen) <= len(SLOT_ORDER) else chosen
    sites = {
        slot: _site(survey, name, layout)
        for slot, (name, layout) in zip(slots, chosen.items(), strict=True)
    }
    blueprints = list(blueprints_for(sites))
    return {slot: _with_bars(survey, site, blueprints) for slot, site in sites.items()}


def _survey(host: nn.Module, example: Inputs) -> Survey:
    """Survey a model with its batch on the first axis or, if that mixes examples, on the second."""
    if not mixes_examples(survey := survey_of(host, example)):
        return survey
    with suppress(Exception):  # the model's own code, on inputs that it may not take
        if not mixes_examples(second := survey_of(host, example, batch_axis=1)):
            return second
    return replace(survey, is_entangled=True)


def _choose(survey: Survey, names: SlotNames | None) -> dict[str, str | None]:
    """Choose submodules for the slots, and choose again if the model ignores one's output."""
    chosen = dict.fromkeys(_pick(survey)) if names is None else _named(survey, names)
    if not (unused := {name: UNUSED for name in chosen if not is_used(survey, name)}):
        return chosen
    outputs = {name: output for name, output in survey.outputs.items() if name not in unused}
    return _choose(replace(survey, outputs=outputs, unusable=survey.unusable | unused), names)


def _site(survey: Survey, name: str, layout: str | None) -> SlotSite:
    output = survey.outputs[name]
    if layout is None:
        assert output.layout
        layout = output.layout
        if LAYOUTS[layout].is_sequence and is_causal(survey, name, LAYOUTS[layout]):
            layout += "_causal"
    return SlotSite(name, output.shape[LAYOUTS[layout].axes.index("C")], layout)


def _with_bars(survey: Survey, site: SlotSite, blueprints: list[str]) -> SlotSite:
    legal = set(BlueprintRegistry.blueprints(site.topology))
    layout = LAYOUTS[site.layout]
    if layout.is_sequence and (
        survey.is_entangled or hides_context(survey, site.submodule, layout)
    ):
        legal -= mixing_blueprints(site.topology)
    return replace(site, barred=tuple(name for name in blueprints if name not in legal))


def _named(survey: Survey, names: SlotNames) -> dict[str, str | None]:
    """Return the named submodules in running order, each with the layout that was given for it."""
    if isinstance(names, Mapping):
        given = list(names.items())
    else:
        parts = (name.partition(":") for name in ([names] if isinstance(names, str) else names))
        given = [(name, layout or None) for name, _, layout in parts]
    if not given or len(dict(given)) < len(given):
        raise _refusal(survey, f"slots must name one submodule or more, each once; got {names}")
    chosen: dict[str, str | None] = {}
    for pattern, layout in given:
        chosen |= {name: layout or chosen.get(name) for name in _matches(survey, pattern)}
    for name, layout in chosen.items():
        _check(survey, name, layout)
    return {name: chosen[name] for name in survey.outputs if name in chosen}


def _matches(survey: Survey, pattern: str) -> list[str]:
    """Return the submodules that match a name, in which `*` is any text without a dot."""
    submodules = list(own_modules(survey.host))[1:]
    matches = re.compile("[^.]*".join(map(re.escape, str(pattern).split("*")))).fullmatch
    if not (found := list(filter(matches, submodules))):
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
    """Pick the first, the middle and the last of the outermost submodules that end a layer."""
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
    """Tell whether `name` is a numbered block around `part`, and so the one that gets the masks."""
    return name[-1].isdigit() and part.startswith(f"{name}.")


def _has_extent(shape: tuple[int, ...], axes: str) -> bool:
    """Tell whether features have more than one pixel or token."""
    return any(size > 1 for size, axis in zip(shape, axes, strict=True) if axis not in "BC")


def _refusal(survey: Survey, problem: str) -> ConfigError:
    return ConfigError(f"{problem}. The usable names are: {', '.join(survey.outputs) or 'none'}.")
