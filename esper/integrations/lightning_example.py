"""This module finds example inputs on which a LightningModule can be run and analysed."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import nn

from esper.integrations.lightning_validation import Batch, Scores, Validation
from esper.kasmina.calls import Inputs, batch_size_of, call, evaluating, with_batch_size
from esper.kasmina.side_effects import leaving_no_trace
from esper.patches import replacing


class ExampleFinder:
    """This class watches one of the module's own steps, to learn which inputs its layers take."""

    def __init__(self, module: LightningModule, validation: Validation) -> None:
        self._module, self._validation = module, validation
        self._calls: dict[nn.Module, Inputs] = {}  # the first, and those that run every layer
        self._hooks = ExitStack()

    def watch(self) -> None:
        """Record the inputs of the module's parts until `stop`, unless they are known already."""
        self.stop()
        if self._calls:
            return
        everything = set(self._module.parameters())

        def note(part: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if part in self._calls or (self._calls and set(part.parameters()) < everything):
                return
            named = zip(inspect.signature(part.forward).parameters, args, strict=False)
            self._calls[part] = with_batch_size(dict(named) | kwargs if kwargs else args, None)

        self._hooks.enter_context(torch.compiler.set_stance("force_eager"))
        for part in self._module.modules():
            has_parameters = next(part.parameters(), None) is not None
            if has_parameters and not isinstance(part, torch.jit.ScriptModule):
                self._hooks.enter_context(part.register_forward_pre_hook(note, with_kwargs=True))

    def stop(self) -> None:
        """Stop recording."""
        self._hooks.close()

    @contextmanager
    def example(self) -> Iterator[Inputs]:
        """Yield example inputs, inside a block in which calling the module on them runs it all.

        Where the module's own `forward` does not serve, it is replaced by the part that holds all
        the parameters, or else by `validation_step`.
        """
        if not self._calls:
            self._watch_a_replay()
        module, calls, self._calls = self._module, self._calls, {}
        first, everything = next(iter(calls.values()), None), set(module.parameters())
        with replacing(module, "log", Scores().log):
            if self._takes(module, first):
                yield first
                return
            wholes = (part for part in calls if set(part.parameters()) == everything)
            whole = next((part for part in wholes if self._takes(part, calls[part])), None)
            forward, inputs = self._by_step() if whole is None else (whole.__call__, calls[whole])
            with replacing(module, "forward", forward):
                yield inputs

    def _watch_a_replay(self) -> None:
        batch = self._first_batch()
        self.watch()
        try:
            with torch.no_grad():
                self._validation.output_for(batch)
        finally:
            self.stop()

    def _first_batch(self) -> Batch:
        validation = self._validation
        if not validation.sample:
            with validation.fetched() as batches:
                validation.sample = [next(batches)]
        return validation.sample[0].copy()

    def _takes(self, part: nn.Module, inputs: Inputs | None) -> bool:
        if not batch_size_of(inputs):
            return False
        try:
            with leaving_no_trace(self._module), evaluating(self._module), torch.no_grad():
                call(part, with_batch_size(inputs, None))
        except Exception:  # anything, since the code is the user's
            return False
        return True

    def _by_step(self) -> tuple[Callable[[Any], Any], Inputs]:
        """Return a `forward` that runs `validation_step`, and its inputs."""
        data, number = self._first_batch()
        is_opaque = not batch_size_of(data) and hasattr(data, "__dict__")

        def forward(given: Any) -> Any:
            if is_opaque:  # the analysis resizes its attributes, since it cannot see into it
                attributes, given = given, copy(data)
                vars(given).update(attributes)
            return self._validation.output_for(Batch(given, number))

        return forward, (dict(vars(data)) if is_opaque else data,)
