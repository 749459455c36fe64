"""Running a LightningModule's own step on a probe's batch, as the Trainer would, but to no effect."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers.logger import DummyLogger

from lightning_mi.activations.batches import copy_batch
from lightning_mi.activations.plan import Runner
from lightning_mi.activations.sandbox import Leave
from lightning_mi.training import internals
from lightning_mi.training.packages import MODULES
from lightning_mi.training.sampling.sources import Source

_MISSING = object()


class Backward(Leave):
    """A step has asked for its first backward pass, of `args[0]`."""


class Replay(Runner):
    """One way to run the module: "validation_step", "training_step", "forward", or the user's function."""

    def __init__(
        self, trainer: Trainer, source: Source, transferred: bool, way: str | Callable[[Any, Any], Any]
    ) -> None:
        self._trainer, self._source, self._transferred, self.way = trainer, source, transferred, way
        self.model = self._module = trainer.lightning_module
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        self.others = [trainer.datamodule, trainer.optimizers, schedulers]  # type: ignore[attr-defined]
        parameters = inspect.signature(getattr(self._module, way)).parameters if isinstance(way, str) else {}
        if "dataloader_iter" in parameters:
            raise ValueError(f"{way} takes a dataloader_iter, so it cannot be run on one batch.")
        self._takes = sum(p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters.values())
        if any(p.kind is p.VAR_POSITIONAL for p in parameters.values()):
            self._takes = max(self._takes, 2)

    @contextmanager
    def running(self, *, training: bool = False) -> Iterator[None]:
        """Nothing is logged, and the step is left where it would go backward or update."""
        trainer, module = self._trainer, self._module
        with ExitStack() as stack:
            stack.callback(setattr, trainer.state, "stage", trainer.state.stage)
            setattr(trainer, "training" if training else "validating", True)
            stack.callback(setattr, trainer, "loggers", trainer.loggers)
            trainer.loggers = [DummyLogger() for _ in trainer.loggers]
            for inner in module.modules():
                if isinstance(inner, MODULES):
                    stack.enter_context(_shadowed(inner, "log", _ignore))
                    stack.enter_context(_shadowed(inner, "manual_backward", _backward))
            for optimizer in internals.stepping_optimizers(trainer):
                stack.enter_context(_shadowed(optimizer, "step", _step))
            if self.way == "validation_step":
                module.on_validation_start()
                module.on_validation_epoch_start()
            yield

    def prepare(self, data: Any) -> Any:
        """Through the precision plugin and the batch transfer hooks, unless it has been already."""
        if self._transferred:
            return copy_batch(data, self._module.device)
        data = self._trainer.precision_plugin.convert_input(copy_batch(data))
        data = internals.before_transfer(self._module, data, self._source.index)
        return self._trainer.strategy.batch_to_device(data, dataloader_idx=self._source.index)

    def run(self, data: Any, index: int) -> Any:
        """On the unwrapped module: the strategy's own step would shift DDP's buffer broadcasts."""
        with self._trainer.precision_plugin.val_step_context():
            if callable(self.way):
                return self.way(self._module, data)
            if self.way == "forward":
                return self._module(data[0])
            return getattr(self._module, self.way)(*(data, index, self._source.index)[: self._takes])


def ways(trainer: Trainer, forward: Callable[[Any, Any], Any] | None) -> list[Any]:
    """The ways to run the module, to be tried in this order."""
    if forward is not None:
        return [forward]
    step = inspect.unwrap(trainer.lightning_module.validation_step)
    validates = getattr(step, "__func__", step) not in [kind.validation_step for kind in MODULES]
    return ["validation_step"] * validates + ["training_step", "forward"]


@contextmanager
def _shadowed(instance: Any, name: str, value: Any) -> Iterator[None]:
    attributes = vars(instance)
    before = attributes.get(name, _MISSING)
    attributes[name] = value
    try:
        yield
    finally:
        attributes.pop(name, None)
        if before is not _MISSING:
            attributes[name] = before


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass


def _backward(loss: Any, *args: Any, **kwargs: Any) -> None:
    raise Backward(loss)


def _step(closure: Callable[[], Any] | None = None, **kwargs: Any) -> None:
    if closure is not None:
        closure()
    raise Leave
