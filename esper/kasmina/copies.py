"""This module makes deep copies of users' models, including their hooks and patched methods."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from copy import deepcopy
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, TypeVar, cast

from torch import Tensor, nn

from esper.kasmina.calls import tensors_in

T = TypeVar("T")
M = TypeVar("M", bound=nn.Module)


def copy_of(model: M) -> M:
    """Return a deep copy of a model, whose hooks and patched methods use the copy's own layers."""
    return copy_with(model, model)


def copy_with_loss(model: M, loss: T) -> tuple[M, T, nn.Module]:
    """Return deep copies of a model and its loss function, and the loss's weights as a module.

    The two are copied together, since a loss may read the model's weights, as a penalty does. A
    part of the loss that is in evaluation mode, such as a teacher network, is frozen.
    """
    if not any(isinstance(each, Tensor) or [*each.parameters()] for each in _parts_of(loss)):
        return copy_of(model), loss, nn.Module()
    both = nn.ModuleList([model, _holding(_parts_of(loss))])
    vars(both)["loss"] = loss
    both = copy_of(both)
    copy, loss = cast(M, both[0]), vars(both)["loss"]
    in_model = {*copy.modules(), *copy.parameters()}
    weights = _holding([each for each in _parts_of(loss) if each not in in_model])
    for module in (each for each in weights.modules() if not each.training):
        for parameter in set(module.parameters(recurse=False)) - in_model:
            parameter.requires_grad_(False)
    device = next(copy.parameters()).device
    for weight in weights.parameters(recurse=False):  # `to` takes only an `nn.Parameter` there
        weight.data = weight.data.to(device)
    for module in weights.children():
        module.to(device)
    return copy, loss, weights


def _parts_of(function: object) -> list[nn.Module | Tensor]:
    """Return the modules and weights that a function or callable object refers to."""
    owner = getattr(function, "__self__", function)
    held = [function] if isinstance(owner, nn.Module) else [function, getattr(owner, "__dict__", 0)]
    reached = _reach(held, set(), set())
    return [each for each in reached if isinstance(each, nn.Module) or _is_weight(each)]


def _is_weight(value: object) -> bool:
    """Tell whether a value is a parameter, or a plain tensor that an optimizer could train."""
    is_trainable = isinstance(value, Tensor) and value.is_leaf and value.requires_grad
    return is_trainable or isinstance(value, nn.Parameter)


def _holding(parts: Iterable[nn.Module | Tensor]) -> nn.Module:
    holder = nn.Module()
    for number, part in enumerate(parts):
        if isinstance(part, Tensor):  # `setattr` would pass over one that is no `nn.Parameter`
            holder._parameters[str(number)] = cast(nn.Parameter, part)
        else:
            holder.add_module(str(number), part)
    return holder


def copy_with(owner: T, model: nn.Module, shared: Iterable[object] = ()) -> T:
    """Return a deep copy of an object that contains a model, sharing only what is in `shared`.

    By itself, `deepcopy` refuses a model that has kept an activation with its graph. It also shares
    functions, so that a hook or a patched `forward` would go on running the original's layers.
    """
    copies: dict[int, Any] = {id(each): each for each in shared}
    attributes = []
    for value in (each for module in model.modules() for each in vars(module).values()):
        # Each module has a dozen empty tables of hooks, which would take most of the time.
        if type(value) in (dict, OrderedDict, set) and not value:
            copies.setdefault(id(value), type(value)())
        else:
            attributes.append(value)
    for tensor in tensors_in(attributes):
        if isinstance(tensor, nn.UninitializedBuffer):  # a lazy norm's, which `deepcopy` refuses
            placement: dict[str, Any] = {"device": tensor.device, "dtype": tensor.dtype}
            copies[id(tensor)] = nn.UninitializedBuffer(**placement)
        elif not tensor.is_leaf:
            copies[id(tensor)] = tensor.detach().clone()

    parts = {id(each) for each in (*model.modules(), *model.parameters(), *model.buffers())}
    reached = (each for each in _reach(attributes, parts, set()) if isinstance(each, FunctionType))
    patches = [each for each in reached if _uses(each, parts)]
    copies |= {id(patch): _unbound_copy(patch) for patch in patches}
    copy = deepcopy(owner, copies)
    for patch in patches:
        _bind(
            copies[id(patch)], lambda each: deepcopy(each, copies) if _uses(each, parts) else each
        )
    for module in model.modules():
        if isinstance(module, nn.RNNBase) and id(module) in copies:
            copies[id(module)].flatten_parameters()  # cuDNN needs the weights in one block
    return copy


def _reach(value: Any, parts: set[int], seen: set[int]) -> Iterator[Any]:
    """Yield a value and all it refers to, recursively, stopping at objects with ids in `parts`."""
    if id(value) not in seen:
        seen.add(id(value))
        yield value
        for held in () if id(value) in parts else _held_by(value):
            yield from _reach(held, parts, seen)


def _uses(value: Any, parts: set[int]) -> bool:
    return any(id(each) in parts for each in _reach(value, parts, set()))


def _held_by(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, tuple | list):
        return value
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, MethodType):
        return (value.__self__,)
    if isinstance(value, FunctionType):
        cells = (cell.cell_contents for cell in value.__closure__ or () if cell != CellType())
        return *cells, value.__defaults__, value.__kwdefaults__, *_layers_named_by(value).values()
    return ()


def _layers_named_by(function: FunctionType) -> dict[str, Any]:
    """Return the global modules, methods and weights that a function reads, by name.

    Functions of the same module count too, if they read such a global themselves.
    """
    scope = function.__globals__
    reads: dict[FunctionType, dict[str, Any]] = {}

    def layers(each: FunctionType) -> dict[str, Any]:
        if each not in reads:
            reads[each] = {}  # a function may call itself
            named = {name: scope.get(name) for name in _names_in(each.__code__)}
            reads[each] = {name: value for name, value in named.items() if is_layer(value)}
        return reads[each]

    def is_layer(value: object) -> bool:
        if isinstance(value, FunctionType):
            is_helper = value.__globals__.get("__name__") == scope.get("__name__")
            return is_helper and bool(layers(value))
        return isinstance(value, nn.Module | MethodType) or _is_weight(value)

    return layers(function)


def _names_in(code: CodeType) -> Iterator[str]:
    """Yield the names that some code reads, with those in its comprehensions and lambdas."""
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


def _unbound_copy(function: FunctionType) -> FunctionType:
    """Copy a function, giving the copy its own closure cells and, if needed, its own globals."""
    cells = [
        CellType(c.cell_contents) if c != CellType() else c for c in function.__closure__ or ()
    ]
    scope = dict(function.__globals__) if _layers_named_by(function) else function.__globals__
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, tuple(cells))
    copy.__kwdefaults__ = function.__kwdefaults__
    vars(copy).update(vars(function))
    return copy


def _bind(function: FunctionType, copied: Any) -> None:
    for cell in function.__closure__ or ():
        if cell != CellType():
            cell.cell_contents = copied(cell.cell_contents)
    function.__defaults__ = copied(function.__defaults__)
    function.__kwdefaults__ = copied(function.__kwdefaults__)
    function.__globals__.update({k: copied(v) for k, v in _layers_named_by(function).items()})
