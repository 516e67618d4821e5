"""This module finds the submodules that new modules could attach to, by running the model."""

import re
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrize import is_parametrized
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import BaseTorchFunctionMode, TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from esper.errors import ConfigError, users_code
from esper.kasmina.analysis.flops import nodes_behind
from esper.kasmina.calls import (
    Inputs,
    call,
    evaluating,
    features_of,
    longest_example,
    map_tensors,
    marked_batch_axis,
    parameter_names,
    tensors_in,
    with_batch_size,
    with_features,
)
from esper.kasmina.seeds.ownership import own_modules
from esper.leyline.layouts import LAYOUTS
from esper.seeding import seeded

BATCH = 3  # a second pass has one example fewer, which shows the batch axis
SHORT_LENGTH = 13  # tokens; no usual width is a multiple of it
EXAMPLE_FAILS = "The model fails on the example", "Give its inputs alone, batch first."
SLOW_PASS = 2**27  # parameters times tokens
_MASK = re.compile(r"mask|pad|length|(^|_)lens?$")  # in the name of an argument
# By the number of axes, then where the batch is, and where the channels are.
_LAYOUT_NAMES = {
    (len(axes := LAYOUTS[name].axes), axes.index("B"), axes.index("C")): name
    for name in ("features", "1d", "2d", "2d_last", "3d", "3d_last", "tokens", "sequence_first")
}
# PyTorch's functions that take their channels, and give them, on a known axis.
_FIRST = {
    *(f"conv{kind}{dims}d" for kind in ("", "_transpose") for dims in (1, 2, 3)),
    *("batch_norm", "group_norm", "instance_norm"),
}
_LAST = {
    "linear",
    "embedding",
    "multi_head_attention_forward",
    "lstm",
    "gru",
    "rnn_tanh",
    "rnn_relu",
}
_LAST_WITH_A_WEIGHT = {"matmul", "addmm"}
_NORMS = {"layer_norm", "rms_norm"}  # a norm over one axis is over the channels
_RESHAPES = {"reshape", "flatten", "unflatten", "einsum"}  # these may move axes without a view


@dataclass(frozen=True)
class SubmoduleOutput:
    """This records the shape, axis layout and depth in the model of one submodule's output."""

    shape: tuple[int, ...]
    batch_axis: int
    layout: str | None  # None if nothing shows it
    layers_before: int  # convolutions and linear maps


@dataclass(frozen=True)
class Survey:
    """This lists the submodules that a new module could attach to, and why the others cannot."""

    host: nn.Module
    inputs: Inputs
    batch_axis: int  # of the inputs
    outputs: dict[str, SubmoduleOutput]  # in the order in which they end
    unusable: dict[str, str]  # the reason, by submodule
    layers: int
    has_masks: bool  # the model uses padding masks or lengths
    answers: list[Tensor]  # the model's floating-point outputs for `inputs`
    is_entangled: bool = False  # examples affect each other, so the batch's axis is in doubt


def probe(host: nn.Module, inputs: Inputs, has_graph: bool = False) -> Any:
    """Return a model's output from a repeatable eval-mode pass that has no side effects."""
    with (
        evaluating(host),
        torch.set_grad_enabled(has_graph),
        seeded(0),
        torch.compiler.set_stance("force_eager"),
    ):
        inputs = with_batch_size(inputs, None)  # a copy, since the model may change it
        with BaseTorchFunctionMode():  # under which PyTorch's encoder does not drop its padding
            return call(host, inputs)


@torch.no_grad()
def initialise_lazy_layers(host: nn.Module, example: Inputs) -> None:
    """Give a model's lazy layers their weights, even those that run only in training."""

    def waiting() -> list[str]:
        tensors = *host.named_parameters(), *host.named_buffers()
        return [key.rpartition(".")[0] for key, each in tensors if is_lazy(each)]

    if waiting():
        with users_code(*EXAMPLE_FAILS), evaluating(host):
            call(host, with_batch_size(example, None))
    if waiting():
        buffers = {each: each.clone() for each in host.buffers() if not is_lazy(each)}
        with suppress(Exception), evaluating(host):  # in training, it may need labels
            for module in host.train().modules():
                module.training &= not hasattr(module, "running_mean")  # its statistics stay
            call(host, with_batch_size(example, None))
        for buffer, before in buffers.items():
            buffer.data.copy_(before)
    for name in waiting():
        raise ConfigError(
            f"The lazy layer {name!r} has no weights yet, and the example does not reach it. "
            "Run the model once on a batch that does, or give the layer its sizes."
        )


def short_example(host: nn.Module, example: Inputs) -> Inputs:
    """Return a batch of tokens cut to a few positions if the model is large, or else unchanged.

    The positions are spread from the first to the last, so padding stays at its end.
    """
    sequences = [each for each in tensors_in(example) if each.dim() > 1]
    are_tokens = all(each.dim() == 2 and not each.is_floating_point() for each in sequences)
    if not (sequences and are_tokens) or marked_batch_axis(example) is not None:
        return example
    weights = sum(each.numel() for each in host.parameters() if not is_lazy(each))
    work = weights * max(each.size(1) for each in sequences)
    if work < SLOW_PASS or longest_example(example) is not None:  # its lengths would be wrong
        return example

    def cut(tokens: Tensor) -> Tensor:
        if tokens.dim() < 2 or tokens.size(1) <= SHORT_LENGTH:
            return tokens
        return tokens[:, torch.linspace(0, tokens.size(1) - 1, SHORT_LENGTH).round().long()]

    with suppress(Exception):  # the model may take only one length
        probe(host, with_batch_size(short := map_tensors(cut, example), BATCH - 1))
        return short
    return example


def survey_of(host: nn.Module, example: Inputs, batch_axis: int = 0) -> Survey:
    """Run a model on two batch sizes, to find the shape and layout of each submodule's output."""
    inputs = with_batch_size(example, BATCH, batch_axis)
    run, fewer = _run(host, inputs), _run(host, with_batch_size(example, BATCH - 1, batch_axis))
    outputs, unusable = {}, dict(run.unusable)
    for name, (shape, channels, layers_before, is_packed) in run.outputs.items():
        other = fewer.outputs[name][0] if name in fewer.outputs else ()
        sizes = list(zip(shape[:2], other, strict=False))
        if is_packed:  # every position of every sequence is a row
            outputs[name] = SubmoduleOutput(shape, 0, "features", layers_before)
        elif (BATCH, BATCH - 1) not in sizes or not 2 <= len(shape) <= 5:
            unusable[name] = f"returns the shape {shape} for a batch of {BATCH}, which is no layout"
        else:
            batch = sizes.index((BATCH, BATCH - 1))
            if len(shape) == 2 or (channels is None and len(shape) == 4 and run.is_2d):
                channels = 1
            layout = _LAYOUT_NAMES.get((len(shape), batch, -1 if channels is None else channels))
            outputs[name] = SubmoduleOutput(shape, batch, layout, layers_before)
    has_masks = run.flags != fewer.flags
    return Survey(host, inputs, batch_axis, outputs, unusable, run.layers, has_masks, run.answers)


def unused_among(survey: Survey, names: Collection[str]) -> list[str]:
    """Return the named submodules whose outputs do not affect the model's."""
    reached = _reached_by_gradients(survey, names)
    return [name for name in names if name not in reached and not _is_used(survey, name)]


def _reached_by_gradients(survey: Survey, names: Collection[str]) -> set[str]:
    """Return the named submodules from which autograd's graph leads to an output, in one pass."""
    nodes: dict[str, int] = {}

    def mark(name: str, _site: nn.Module, _inputs: Any, output: Any) -> Any:
        h = features_of(output)
        h = (h if h.requires_grad else h.detach().requires_grad_()).clone()
        if h.grad_fn:
            nodes[name] = h.grad_fn._sequence_nr()
        return with_features(output, h)

    host = survey.host
    with suppress(Exception), ExitStack() as stack:  # a model may run only without gradients
        for name in names:
            stack.enter_context(host.get_submodule(name).register_forward_hook(partial(mark, name)))
        with torch.inference_mode(False):
            behind = nodes_behind(list(tensors_in(probe(host, survey.inputs, has_graph=True))))
        return {name for name, node in nodes.items() if node in behind}
    return set()


def _is_used(survey: Survey, name: str) -> bool:
    """Tell whether changing the named submodule's output changes the model's outputs.

    For a model without outputs, assume that it does.
    """

    def answers(change: Callable[[Tensor], Tensor]) -> list[Tensor]:
        with survey.host.get_submodule(name).register_forward_hook(
            lambda _site, _inputs, output: with_features(output, change(features_of(output)))
        ):
            return _answers(survey.host, survey.inputs)

    with suppress(Exception):  # a model that fails on the change has read the features
        # Only NaN gets through a layer that starts at zero. It comes last, as some kernels abort.
        for change in (torch.randn_like, lambda h: h * torch.nan):
            if not all(map(torch.equal, survey.answers, answers(change))):
                return True
        return not survey.answers
    return True


def _answers(host: nn.Module, inputs: Inputs) -> list[Tensor]:
    return [each for each in tensors_in(probe(host, inputs)) if each.is_floating_point()]


@dataclass
class _Run:
    """This collects the submodules' output shapes and the model's outputs in one forward pass."""

    outputs: dict[str, tuple[tuple[int, ...], int | None, int, bool]] = field(default_factory=dict)
    unusable: dict[str, str] = field(default_factory=dict)
    answers: list[Tensor] = field(default_factory=list)
    layers: int = 0
    flags: int = 0
    is_2d: bool = False


def _run(host: nn.Module, inputs: Inputs) -> _Run:
    run, axes = _Run(), ChannelAxes()
    seen: dict[str, tuple[Tensor, int, bool]] = {}

    def note(name: str, module: nn.Module, _inputs: Any, output: Any) -> None:
        h = features_of(output)
        run.layers += _is_layer(module)
        if seen.pop(name, None) or name in run.unusable:
            run.unusable[name] = "is called more than once in a forward pass"
        elif not (isinstance(h, Tensor) and h.is_floating_point()):
            run.unusable[name] = "returns no floating-point tensor"
        else:
            first = output[0] if type(output) is tuple else output
            seen[name] = h, run.layers, isinstance(first, PackedSequence)

    def note_masks(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        axes.flags += _flags_in(dict(zip(parameter_names(module), args, strict=False)) | kwargs)

    with ExitStack() as hooks:
        for name, module in own_modules(host).items():
            if isinstance(module, torch.jit.ScriptModule):  # which takes no hook
                continue
            hooks.enter_context(module.register_forward_pre_hook(note_masks, with_kwargs=True))
            if name:
                hooks.enter_context(module.register_forward_hook(partial(note, name)))
        with axes:
            run.answers = _answers(host, inputs)
    # Only now, since the layer that reads a tensor may be the first to show its channels.
    for name, (h, layers, is_packed) in seen.items():
        run.outputs[name] = tuple(h.shape), axes.of(h), layers, is_packed
    run.flags, run.is_2d = axes.flags, axes.has_2d_convolutions
    return run


def _flags_in(given: Mapping[Any, Any]) -> int:
    masks = (v for k, v in given.items() if isinstance(v, Tensor) and _MASK.search(str(k)))
    inner = (each for each in given.values() if isinstance(each, Mapping))
    return sum(map(Tensor.numel, masks)) + sum(map(_flags_in, inner))


def _is_layer(module: nn.Module) -> bool:
    weights = [each for name, each in module.named_parameters(recurse=False) if "weight" in name]
    if is_parametrized(module):  # such as by a weight norm, which keeps the weight in a child
        weights += module.get_submodule("parametrizations").parameters()
    return not isinstance(module, nn.Embedding) and any(each.dim() >= 2 for each in weights)


class ChannelAxes(TorchFunctionMode):
    """This `TorchFunctionMode` finds which axis of each tensor in a model holds its channels."""

    def __init__(self) -> None:
        super().__init__()
        self._axes = WeakIdKeyDictionary()
        self.has_2d_convolutions = False
        self.flags = 0  # the values in masks that the model computes, such as `tokens != 0`

    def of(self, tensor: Tensor) -> int | None:
        """Return the channel axis of a tensor, or None if no layer has shown it."""
        axis: int | None = self._axes.get(tensor)
        return axis

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        output = func(*args, **(kwargs or {}))
        name, given = getattr(func, "__name__", ""), list(tensors_in((args, kwargs)))
        self.has_2d_convolutions |= name == "conv2d"
        for tensor in tensors_in(output):
            if tensor.dim() < 2 or tensor.is_nested or not given:
                continue
            if tensor.dtype is torch.bool and (tensor.dim() == 2 or given[0].dtype is torch.long):
                self.flags += tensor.numel()
            elif (axis := _layers_axis(name, args, given)) is not None:
                self._axes[tensor] = axis % tensor.dim()
                if given[0].is_floating_point() and given[0].dim() == tensor.dim():
                    self._axes.setdefault(given[0], axis % tensor.dim())
            elif tensor not in self._axes:
                self._inherit(tensor, given, moved=name in _RESHAPES or tensor._is_view())
        return output

    def _inherit(self, tensor: Tensor, given: list[Tensor], moved: bool) -> None:
        for source in sorted(given, key=lambda each: each.shape != tensor.shape):
            if (axis := self.of(source)) is None:
                continue
            if not moved and source.dim() == tensor.dim():
                self._axes[tensor] = axis
                return
            found = [n for n, size in enumerate(tensor.shape) if size == source.size(axis)]
            if len(found) > 1 or (not found and source.dim() == tensor.dim()):  # a tie, or a slice
                among = found or range(tensor.dim())
                found = [n for n in among if tensor.stride(n) == source.stride(axis)]
                found = [n for n in found if tensor.size(n) > 1] or found
            if len(found) == 1:
                self._axes[tensor] = found[0]
                return


def _layers_axis(name: str, args: Any, given: list[Tensor]) -> int | None:
    if name in _FIRST:
        return 1
    is_linear = name in _LAST_WITH_A_WEIGHT and isinstance(given[-1], nn.Parameter)
    is_norm = name in _NORMS and len(args) > 1 and len(args[1]) == 1
    return -1 if name in _LAST or is_linear or is_norm else None
