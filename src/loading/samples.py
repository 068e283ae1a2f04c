"""From samples to a batch. Samples that are None are left out, and unreadable ones may be."""

from collections.abc import Callable
from typing import Any

from ..engine.data import Batch, Incomplete, NoSamples
from ..utils.errors import first_line


class BatchMaker:
    def __init__(self, collate: Callable, skips_unreadable: bool) -> None:
        self.collate, self.skips_unreadable = collate, skips_unreadable
        self.samples: list[Any] = []
        self.unreadable: dict[str, str] = {}

    def add(self, read: Callable[[Any], Any], key: Any, name: Callable[[Any], str]) -> None:
        try:
            self.samples.append(read(key))
        except Exception as error:
            if not self.skips_unreadable:
                raise
            self.samples.append(None)
            self.unreadable[name(key)] = f"{type(error).__name__}: {first_line(error)}"

    def batch(self) -> Batch:
        present = [sample for sample in self.samples if sample is not None]
        batch = self.collate(present) if present else NoSamples
        if len(present) == len(self.samples):
            return batch
        return Incomplete(batch, [sample is not None for sample in self.samples], self.unreadable)


def transformed(sample: Any, transform: Callable | None) -> Any:
    return sample if transform is None or sample is None else transform(sample)
