"""A folder of images with one subfolder per class, with or without splits above them."""

import logging
import os
import random
import statistics
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch

from regrad_bench.data.bit_depth import Window
from regrad_bench.data.cache import Origin, has_entry, origin_of
from regrad_bench.data.folder_layout import Classes, Skipped, find_layout
from regrad_bench.data.image_files import BrokenImage, open_image
from regrad_bench.data.loading import DataSource
from regrad_bench.data.pictures import SIZE_SAMPLE, Survey, central_square, side_and_channels
from regrad_bench.data.progress import image_bar
from regrad_bench.data.splits import Examples, default_size
from regrad_bench.data.streams import Stream, chunk_slices

LAST_BYTES = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}  # of a file that is not cut short
MIN_THREADED_SIDE = 128  # smaller images decode faster than threads can take turns

Listing = list[tuple[str, int]]

_scanned: dict[Origin, Survey] = {}  # a grid can name one folder in many blocks


def image_folder_source(folder: Path, label: str) -> DataSource | None:
    """The classes of images in `folder`, if there are any."""
    layout = find_layout(folder)
    if layout is None:
        return None
    skipped = layout.skipped
    numbers = {name: number for number, name in enumerate(sorted(layout.splits["train"]))}
    listings = {split: _shuffled(classes, numbers) for split, classes in layout.splits.items()}
    paths = [path for listing in listings.values() for path, _ in listing]
    origin = origin_of(folder, paths)

    def scan() -> Survey:
        if origin not in _scanned:
            _scanned[origin] = survey_files(paths, label)
        return _scanned[origin]

    def check() -> None:
        _tell_of(skipped)
        if not has_entry(origin):
            scan()

    def read(size: int) -> dict[str, Stream]:
        survey = scan()
        side = min(size, survey.side)
        shape = survey.channels, side, side

        def stream(listing: Listing) -> Stream:
            labels = (number for _, number in listing)
            return Stream(label, len(listing), shape, _chunks(listing, shape, survey), labels)

        return {split: stream(listing) for split, listing in listings.items()}

    try:
        sides = [_side(path) for path, _ in listings["train"][:SIZE_SAMPLE]]
    except BrokenImage:
        scan()  # which names all of them
        raise
    return DataSource(label, default_size(statistics.median_low(sides)), read, origin, check)


def _shuffled(classes: Classes, numbers: dict[str, int]) -> Listing:
    """A fixed order in which the first few images are a fair sample of the classes."""
    listing = [(path, numbers[name]) for name in sorted(classes) for path in classes[name]]
    random.Random(0).shuffle(listing)
    return listing


def _tell_of(skipped: Skipped) -> None:
    for reason, paths in skipped.items():
        if paths:
            more = f" and {len(paths) - 1:,} more" if len(paths) > 1 else ""
            _warn_once(f"Left out {paths[0]}{more}: {reason}.")


@cache
def _warn_once(message: str) -> None:
    logging.getLogger(__name__).warning(message)


def survey_files(paths: list[str], label: str) -> Survey:
    """Broken images are named together."""
    survey, faults = Survey(), []
    with image_bar(f"Scanning {label}", len(paths)) as bar:
        for path in paths:
            try:
                with open_image(path) as image:
                    survey.add(image)
                    if (end := LAST_BYTES.get(image.format or "")) and not _ends_with(path, end):
                        image.load()  # cut short, or with a camera's extras: decoding tells which
            except BrokenImage as broken:
                faults += broken.faults
            bar.update()
    if faults:
        raise BrokenImage(sorted(faults))
    return survey


def _side(path: str) -> int:
    with open_image(path) as image:
        return side_and_channels(image)[0]


def _ends_with(path: str, end: bytes) -> bool:
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        file.seek(-len(end), os.SEEK_END)
        return file.read() == end


def _threads(side: int) -> int:
    return torch.get_num_threads() if side >= MIN_THREADED_SIDE else 1


def _chunks(listing: Listing, shape: tuple[int, ...], survey: Survey) -> Iterator[Examples]:
    decode = partial(decode_image, side=shape[-1], channels=shape[0], window=survey.window)
    threads = _threads(survey.side)
    with ThreadPoolExecutor(threads) as pool:
        for part in chunk_slices(len(listing), shape):
            paths, numbers = zip(*listing[part], strict=True)
            images = pool.map(decode, paths) if threads > 1 else map(decode, paths)
            yield Examples(np.stack(list(images)), np.array(numbers))


def decode_image(path: str, side: int, channels: int, window: Window) -> np.ndarray:
    with open_image(path) as image:
        return central_square(image, side, channels, window)
