"""This module orders a model's subnetworks into a ladder, on which each rung costs about half."""

import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain

import torch
from torch import nn

from esper.errors import EsperError
from esper.kasmina.analysis.flops import EXAMPLES, count_batch, without_autocast_cache
from esper.kasmina.calls import Inputs
from esper.kasmina.seeds.ownership import numbered_seeds
from esper.kasmina.subnetwork.blocks import Call, calls_in, find_blocks
from esper.kasmina.subnetwork.channels import find_channel_groups
from esper.kasmina.subnetwork.freshness import trained_layer
from esper.kasmina.subnetwork.heads import find_head_groups
from esper.kasmina.subnetwork.parts import COARSE, WHOLE, Block, Grain, Group, Size, axes_of
from esper.kasmina.subnetwork.proof import Prover
from esper.leyline.on_demand import OnDemand
from esper.seeding import seeded

LOWEST_COST = 1 / 64
MOST_COST_RATIO = 0.75  # of a rung, to the one above
WIDTHS = [2 ** (-n / 4) for n in range(1, 29)]
NARROWING_PAYS = 0.85  # while half the width costs at most this much
ONE_BLOCK_BELOW = 0.3  # of the width
PROVING_WIDTH = 0.4  # an uneven fraction, at which nothing fits by luck
WHOLE_MODEL = "the whole model"
LISTS = nn.Sequential, nn.ModuleList
FRACTIONS = {1 / 2: "half", 1 / 4: "a quarter of", 1 / 8: "an eighth of"}


class NoLadderError(EsperError):
    """This error says why a model must train whole."""


@dataclass(frozen=True)
class MeasuredSize:
    """This is one rung of a ladder: a size of the model, and what it costs.

    Attributes:
        cost: Its training FLOPs, as a share of the whole model's.
        layers: The layers with weights that it runs.
        values: The activations that those layers write for one example.
        description: Its size in words, such as "half the channels".
    """

    size: Size
    cost: float
    params: int
    layers: int
    values: float
    description: str


Ladder = Sequence[MeasuredSize]  # the whole model first, and then each smaller one


def find_ladder(model: nn.Module, example: Inputs, grain: Grain = COARSE) -> Ladder:
    """Return a model's nested subnetworks, each proved on `example`, a batch of `EXAMPLES`.

    The search for a rung runs when that rung is first read, so leave the model as it is until then.

    Raises:
        NoLadderError: On reading, if the model is trained, has no parts that can be dormant, or
            cannot be traced.
    """
    return OnDemand(_proved_rungs(model, example, grain))


def _proved_rungs(model: nn.Module, example: Inputs, grain: Grain) -> Iterator[MeasuredSize]:
    if numbered_seeds(model):
        raise NoLadderError("it has been grown before")
    with _searching(model):
        if layer := trained_layer(model):
            raise NoLadderError(f"its weights look trained, as in {layer!r}")
        rungs = _Search(model, example, grain).rungs()
        whole, smaller = next(rungs), next(rungs, None)
    if smaller is None:
        raise NoLadderError("too few of its blocks and channels are proved safe to leave dormant")
    yield whole
    while smaller:
        yield smaller
        with _searching(model):
            smaller = next(rungs, None)


@contextmanager
def _searching(model: nn.Module) -> Iterator[None]:
    """Run a model quietly and repeatably in a block, and raise `NoLadderError` if it fails."""
    try:
        with (
            torch.inference_mode(False),
            without_autocast_cache(),
            seeded(0),
            warnings.catch_warnings(action="ignore"),
            torch.compiler.set_stance("force_eager"),
            torch.autocast(next(model.parameters()).device.type, enabled=False),
        ):
            yield
    except NoLadderError:
        raise
    except Exception as error:  # a user's model may fail in any way
        cause = f"{type(error).__name__}: {error}".strip().partition("\n")[0]
        raise NoLadderError(f"it cannot be traced ({cause})") from error


class _Search:
    """This finds and proves a model's parts, and picks the sizes that make its ladder."""

    def __init__(self, model: nn.Module, example: Inputs, grain: Grain) -> None:
        self._prover = Prover(model, example)
        self._modules = dict(self._prover.model.named_modules())
        self._calls = calls_in(self._prover.model, self._prover.example)
        self._unrun = {
            name: (layer, axes)
            for name, layer in self._modules.items()
            if name not in self._calls and (axes := axes_of(layer))
        }
        self._weights = dict(model.named_parameters(remove_duplicate=False))
        uses = Counter(self._weights.values())
        # Frozen weights must stay as they are, and shared ones have uses that are not known.
        self._fixed = {k for k, w in self._weights.items() if uses[w] > 1 or not w.requires_grad}
        self._fixed |= {*self._unseen_weights(), *self._mirrored_weights()}
        self._blocks = self._proved_blocks()
        self._groups = self._proved_groups(grain)

    def rungs(self) -> Iterator[MeasuredSize]:
        """Yield the whole model, and below it the sizes nearest to each half of the cost."""
        whole, sizes = self._flops(self._prover.model), list(self._sizes())
        estimates = {size: self._estimate(size) for size in (WHOLE, *sizes)}
        yield (last := self._rung(WHOLE, 1.0))
        while sizes and last.cost * MOST_COST_RATIO > LOWEST_COST:
            wanted = estimates[last.size] / 2
            size = min(sizes, key=lambda each: abs(math.log(estimates[each] / wanted)))
            sizes = sizes[sizes.index(size) + 1 :]
            flops = self._prover.measured(size, self._flops)
            if flops is not None and flops / whole <= MOST_COST_RATIO * last.cost:
                yield (last := self._rung(size, flops / whole))

    def _unseen_weights(self) -> Iterator[str]:
        """Yield the weights of layers that the example never reached, so that none is proved."""
        for name, (layer, _) in self._unrun.items():
            is_inlined = isinstance(self._modules[name.rpartition(".")[0]], nn.MultiheadAttention)
            if not is_inlined:
                yield from (key for key, _ in layer.named_parameters(name))

    def _mirrored_weights(self) -> Iterator[str]:
        """Yield the weights of any submodule that has an idle copy beside it, as a teacher is.

        The user's code copies weights from one to the other, so their shapes must stay alike.
        """
        for parent, module in self._modules.items():
            alike = defaultdict(list)
            for key, child in module.named_children() if not isinstance(module, LISTS) else ():
                shapes = tuple((name, each.shape) for name, each in child.named_parameters())
                alike[shapes].append(f"{parent}.{key}".lstrip("."))
            for shapes, names in alike.items():
                keys = [[f"{name}.{key}" for key, _ in shapes] for name in names]
                is_idle = (
                    self._fixed.issuperset(own)
                    or not any(key.rpartition(".")[0] in self._calls for key in own)
                    for own in keys
                )
                if len(names) > 1 and any(is_idle):
                    yield from chain(*keys)

    def _proved_blocks(self) -> list[Block]:
        """Return the blocks in the order in which they go dormant: each run from its end."""
        blocks = [
            block
            for block in find_blocks(self._prover.model, self._calls)
            if not any(key.startswith(f"{block.name}.") for key in self._fixed)
        ]
        blocks.sort(key=lambda block: -block.position / block.run_length)
        return self._prover.passing(blocks, lambda each: Size(tuple(each)))

    def _proved_groups(self, grain: Grain) -> list[Group]:
        def proved(groups: list[Group]) -> list[Group]:
            usable = [replace(each, grain=grain) for each in groups if self._is_usable(each)]
            return self._prover.passing(usable, lambda some: Size((), tuple(some), PROVING_WIDTH))

        heads, channels = list(find_head_groups(self._prover.model)), []
        writers = {cut.key.rpartition(".")[0] for g in heads for cut in g.cuts if not cut.reads}
        with suppress(Exception):  # the blocks and heads still serve if the library fails
            channels = find_channel_groups(self._prover.model, self._prover.short, writers)
        return proved(heads) + proved(channels)

    def _is_usable(self, group: Group) -> bool:
        """Tell whether a group has no fixed weight, and no layer that never ran might read it."""
        if any(cut.key in self._fixed for cut in group.cuts):
            return False
        unseen = (getattr(layer, axes.input_count, 0) for layer, axes in self._unrun.values())
        return group.are_heads or not any(width % group.units == 0 for width in unseen)

    def _sizes(self) -> Iterator[Size]:
        """Yield ever smaller sizes: first with fewer blocks, and then narrower.

        Blocks go first, since narrow layers run far below a processor's peak. A model that is one
        run of blocks keeps two of them until it is narrow. Narrowing ends where it saves little.
        """
        blocks, groups = tuple(self._blocks), tuple(self._groups)
        is_one_run = bool(blocks) and len(blocks) == blocks[0].run_length - 1
        last = Size(blocks[: len(blocks) - is_one_run])
        yield from (Size(blocks[:count]) for count in range(1, len(last.dormant) + 1))
        for width in WIDTHS:
            halved = Size(last.dormant, groups, last.width / 2)
            if self._estimate(halved) > NARROWING_PAYS * self._estimate(last):
                break
            yield (last := Size(blocks if width < ONE_BLOCK_BELOW else last.dormant, groups, width))
        if last.dormant != blocks:
            yield Size(blocks, last.groups, last.width)

    def _estimate(self, size: Size) -> float:
        """Estimate a size's cost from its layers' products, which is quicker than running it."""
        total = 1.0
        for name, record in self._calls.items():
            layer, key = self._modules[name], f"{name}.weight"
            if axes := axes_of(layer):
                weight = self._weights[key]
                fan_in = weight.numel() / weight.size(axes.outputs)
                total += record.times * math.prod(record.output_shape) * fan_in * size.share_of(key)
            elif isinstance(layer, nn.MultiheadAttention):
                total += math.prod(record.output_shape) * 4 * layer.embed_dim * size.runs(name)
        return total

    def _flops(self, model: nn.Module) -> float:
        for key, weight in model.named_parameters():
            weight.requires_grad_(self._weights[key].requires_grad)
        count = count_batch(model, self._prover.example)
        return count.forward + count.backward

    def _rung(self, size: Size, cost: float) -> MeasuredSize:
        weights = {weight: key for key, weight in self._weights.items()}
        params = round(sum(each.numel() * size.share_of(key) for each, key in weights.items()))
        layers = [name for name in self._calls if f"{name}.weight" in self._weights]
        layers = list(filter(size.runs, layers))
        values = sum(_values_of(name, self._calls, size) for name in layers) / EXAMPLES
        return MeasuredSize(size, cost, params, len(layers), values, self._describe(size))

    def _describe(self, size: Size) -> str:
        parts = []
        if size.dormant:
            count = len(size.dormant)
            parts.append(f"{count} residual block{'s' * (count > 1)} dormant")
        if size.width < 1:
            share = FRACTIONS.get(size.width, f"{size.width:.0%} of")
            heads = " and heads" if any(group.are_heads for group in size.groups) else ""
            parts.insert(0, f"{share} the channels{heads}")
        return ", and ".join(parts) or WHOLE_MODEL


def _values_of(layer: str, calls: Mapping[str, Call], size: Size) -> float:
    """Return how many activations a layer writes at a given size."""
    written = (each for each in size.slices.get(f"{layer}.weight", ()) if not each.reads)
    share = math.prod(len(each.awake) / each.length for each in written)
    return calls[layer].times * math.prod(calls[layer].output_shape) * share
