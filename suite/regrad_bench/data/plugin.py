"""A data set from the user's own function, which returns a Dataset or several."""

import random
import statistics
from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset

from regrad_bench.data.bit_depth import Window
from regrad_bench.data.loading import DataSource, check_count
from regrad_bench.data.pictures import SIZE_SAMPLE, Survey, central_square, side_and_channels
from regrad_bench.data.plugin_items import picture_and_label
from regrad_bench.data.progress import image_bar
from regrad_bench.data.splits import SPLIT_OF_WORD, Examples, default_size
from regrad_bench.data.streams import Stream, chunk_slices
from regrad_bench.errors import UserError, unknown
from regrad_bench.plugins.loading import describe_error
from regrad_bench.plugins.seeding import seeded

SPLITS_BY_COUNT = {1: ("train",), 2: ("train", "test"), 3: ("train", "validation", "test")}


@dataclass(frozen=True)
class _Part:
    name: str
    dataset: Any
    count: int

    @contextmanager
    def item(self, index: int) -> Iterator[tuple[Image.Image, int]]:
        """A block, since Pillow decodes an image only when it is used."""
        where = f"Item {index} of {self.name}"
        with _their_errors(where):
            item = self.dataset[index]
            try:
                yield picture_and_label(item)
            except UserError as error:
                raise UserError(f"{where} {error}") from None

    def header(self, index: int) -> tuple[int, int]:
        with self.item(index) as (image, _):
            return side_and_channels(image)


def plugin_source(label: str, find_function: Callable[[], Callable[..., Any]]) -> DataSource:
    with seeded(0):
        function = find_function()
    with seeded(0), _their_errors(label):
        parts = _parts(function(), label)
    check_count(label, sum(part.count for part in parts.values()))
    train = parts["train"]
    with seeded(0):
        sample = random.sample(range(train.count), min(SIZE_SAMPLE, train.count))
        side = statistics.median_low(train.header(index)[0] for index in sorted(sample))
        for part in parts.values():
            part.header(0)  # a fault of a whole split shows now
    return DataSource(label, default_size(side), lambda size: _read(parts, label, size))


def _parts(returned: object, label: str) -> dict[str, _Part]:
    if isinstance(returned, Mapping):
        datasets = _by_split(returned, label)
    elif isinstance(returned, tuple | list) and len(returned) in SPLITS_BY_COUNT:
        datasets = dict(zip(SPLITS_BY_COUNT[len(returned)], returned, strict=True))
    else:
        datasets = {"train": returned}
    return {split: _part(f"{label} ({split})", each) for split, each in datasets.items()}


def _by_split(returned: Mapping[Any, object], label: str) -> dict[str, object]:
    datasets = {}
    for key, dataset in returned.items():
        split = SPLIT_OF_WORD.get(str(key).lower())
        if split is None:
            raise unknown(f"split of {label}:", str(key), SPLIT_OF_WORD)
        if split in datasets:
            raise UserError(f"{label} gives the {split} split twice.")
        datasets[split] = dataset
    if "train" not in datasets:
        raise UserError(f"{label} gives no train split.")
    return datasets


def _part(name: str, dataset: object) -> _Part:
    if isinstance(dataset, DataLoader):
        raise UserError(f"Got a DataLoader for {name}. Return its .dataset: regrad makes batches.")
    indexable = hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset | str)
    if not (indexable and isinstance(dataset, Sized)):
        got = "None" if dataset is None else type(dataset).__name__
        raise UserError(
            f"Got {got} for {name}, which needs a Dataset with __len__ and __getitem__."
        )
    if not len(dataset):
        raise UserError(f"There are no images in {name}.")
    return _Part(name, dataset, len(dataset))


def _read(parts: dict[str, _Part], label: str, size: int) -> dict[str, Stream]:
    survey = _survey(list(parts.values()), label, size)
    side = min(size, survey.side)
    shape = survey.channels, side, side
    return {
        split: Stream(
            part.name, part.count, shape, _chunks(part, shape, survey.window), _labels(part)
        )
        for split, part in parts.items()
    }


def _survey(parts: list[_Part], label: str, size: int) -> Survey:
    survey = Survey()
    with seeded(0), image_bar(f"Scanning {label}", sum(part.count for part in parts)) as bar:
        for item in (part.item(index) for part in parts for index in range(part.count)):
            with item as (image, _):
                survey.add(image)
            if survey.channels == 3 and survey.side >= size and survey.levels is None:
                break  # no later image can ask for more
            bar.update()
    return survey


def _chunks(part: _Part, shape: tuple[int, ...], window: Window) -> Iterator[Examples]:
    for rows in chunk_slices(part.count, shape):
        images, labels = [], []
        with seeded(rows.start):
            for index in range(rows.start, rows.stop):
                with part.item(index) as (image, label):
                    images.append(central_square(image, shape[-1], shape[0], window))
                    labels.append(label)
        yield Examples(np.stack(images), np.array(labels))


def _labels(part: _Part) -> Iterator[int]:
    labels = []
    with seeded(0):
        for index in range(part.count):
            with part.item(index) as (_, label):
                labels.append(label)
    yield from labels


@contextmanager
def _their_errors(where: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        raise UserError(f"{where} fails: {describe_error(error)}") from error
