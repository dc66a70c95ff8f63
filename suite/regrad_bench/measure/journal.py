"""The trainings of cells that have no record yet. An interruption then costs one training."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from regrad_bench.core.atomic_write import atomic_write
from regrad_bench.core.hashing import of_values
from regrad_bench.records import Digests, Training

JOURNAL_FOLDER = ".trainings"


@dataclass(frozen=True)
class Journal:
    folder: Path
    machine: tuple[object, ...]  # what else a training's rounding and timing depend on

    def read(self, settings: str, digests: Digests) -> list[Training]:
        trainings = []
        for path in sorted(self.folder.glob(f"{self._prefix(settings, digests)}-*.json")):
            with suppress(OSError, msgspec.DecodeError):  # then it is trained again
                trainings.append(msgspec.json.decode(path.read_bytes(), type=Training))
        return trainings

    def write(self, settings: str, digests: Digests, training: Training) -> None:
        # Two workers may end the same training at once.
        own = of_values([training.seed, training.budget, training.rate_factor, os.getpid()])
        with suppress(OSError):  # the cell matters more
            self.folder.mkdir(exist_ok=True)
            with atomic_write(
                self.folder / f"{self._prefix(settings, digests)}-{own}.json"
            ) as file:
                file.write(msgspec.json.encode(training))

    def _prefix(self, settings: str, digests: Digests) -> str:
        return of_values([settings, json.dumps(digests, sort_keys=True), self.machine])
