"""The probes of all splits: drawn at the start, or sampled from streams until they close."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer

from lightning_mi.activations.batches import Batch, copy_batch
from lightning_mi.training.measuring.split import Split
from lightning_mi.training.messages import Messages
from lightning_mi.training.ranks import Ranks
from lightning_mi.training.sampling.probe import Probe
from lightning_mi.training.sampling.sources import find_sources
from lightning_mi.training.sampling.stream import load_batches, save_batches
from lightning_mi.training.settings import Settings

# A training stream whose length is known is sampled for at least this many batches.
_KNOWN_SPAN = 1000


class Probes:
    """Every rank ends up with the same probes: rank 0's, or for a stream a sample of all ranks' batches.

    Args:
        earlier: By split, what a run that is being continued had: its indices, or None for a stream.
        earlier_folder: Where that run stored its streams' probes.
        folder: Where this one stores them, if anywhere.
    """

    def __init__(
        self,
        trainer: Trainer,
        settings: Settings,
        messages: Messages,
        earlier: Mapping[str, list[int] | None],
        earlier_folder: str | None,
        folder: str | None,
    ) -> None:
        self._trainer, self._messages, self._ranks = trainer, messages, Ranks(trainer)
        self._earlier, self._earlier_folder, self._folder = earlier, earlier_folder, folder
        self._choices = []
        for sources in find_sources(trainer, settings.data):
            sources = [source for source in sources if source.split in earlier] or sources
            self._choices.append([Split(trainer, settings, source) for source in sources])
        for split in self._candidates():
            if not split.is_watched:
                split.probe = self._ranks.from_first(lambda: split.draw(earlier.get(split.name)))  # noqa: B023

    @property
    def splits(self) -> list[Split]:
        """The preferred split of each choice."""
        return [choice[0] for choice in self._choices]

    @property
    def closed(self) -> bool:
        """Whether measuring can begin."""
        return all(split.probe is not None for split in self.splits)

    def state(self) -> dict[str, list[int] | None]:
        """What a later run takes as `earlier`."""
        return {**self._earlier, **{split.name: split.probe.indices for split in self.splits if split.probe}}

    def check(self, batches: Mapping[tuple[str, int], Any]) -> None:
        """Try each stream on a batch of its (loop, loader index), so that a mistake is seen before any update."""
        for split in self.splits:
            data = batches.get((str(split.source.loop), split.source.index))
            if split.probe is None:
                first = Probe([Batch(copy_batch(data, "cpu"))], transferred=True)
                self._ranks.everywhere(lambda: None if data is None else split.check(first))  # noqa: B023

    def offer(self, loop: str, index: int, data: Any) -> None:
        """Show the streams a batch of the Trainer's."""
        for split in self._open(loop):
            if split.source.index != index:
                continue
            reservoir, first = split.reservoir, split.reservoir.offered == 0
            with self._messages.surviving(f"sample a batch of split {split.name!r}"):
                reservoir.offer(data)
            if loop == "train":
                if first:
                    known = self._trainer.num_training_batches != float("inf")
                    reservoir.span = self._ranks.share(max(reservoir.span, _KNOWN_SPAN * known))
                if split.name in self._earlier and first:
                    self._reopen(split)
                if split.probe is None and reservoir.offered >= reservoir.span:
                    self._close(split)

    def close(self, loop: str) -> None:
        """Close the probes of one loop's streams, however short they are."""
        for split in self._open(loop):
            if loop == "val" and split.name in self._earlier:
                self._reopen(split)
            if split.probe is None:
                self._close(split)

    def settle(self, *, last_chance: bool = False) -> None:
        """At an epoch's end: close training streams, and give up waiting for validation where we may."""
        self.close("train")
        for choice in self._choices:
            if len(choice) > 1:
                choice[:] = [split for split in choice if split.probe is not None][:1] or choice
        if last_chance:
            for split in self.splits:
                if split.probe is None:
                    self._messages.warn(f"Split {split.name!r} gave no batches, so it was never measured.")
            self._choices = [choice for choice in self._choices if choice[0].probe is not None]

    def _candidates(self) -> list[Split]:
        return [split for choice in self._choices for split in choice]

    def _open(self, loop: str) -> list[Split]:
        return [split for split in self._candidates() if split.probe is None and split.source.loop == loop]

    def _close(self, split: Split) -> None:
        with self._messages.surviving(f"pool the batches of split {split.name!r}"):
            self._keep(split, split.reservoir.batches(self._ranks.everywhere(lambda: split.reservoir.kept)))

    def _reopen(self, split: Split) -> None:
        task = f"read back the probe of split {split.name!r}, so its curves go on with a new one"
        with self._messages.surviving(task):
            arguments = str(self._earlier_folder), split.file_name, split.reservoir.kept
            self._keep(split, self._ranks.from_first(lambda: load_batches(*arguments)))

    def _keep(self, split: Split, batches: list[Batch]) -> None:
        if not batches:
            return
        split.probe, split.reservoir.kept = Probe(batches, transferred=True), []
        if self._folder is not None and self._ranks.rank == 0:
            with self._messages.surviving(f"store the probe of split {split.name!r}"):
                save_batches(self._folder, split.file_name, batches)
