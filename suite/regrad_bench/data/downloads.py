"""Public data sets, which torchvision downloads into the user's cache."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPException
from pathlib import Path

import numpy as np
import torchvision
from filelock import FileLock

from regrad_bench.data.cache import cache_folder
from regrad_bench.data.loading import DataSource
from regrad_bench.data.splits import Examples, default_size
from regrad_bench.errors import UserError


def download_source(label: str, class_name: str, side: int) -> DataSource:
    """The data set `torchvision.datasets.<class_name>`, whose images are `side` px square."""
    return DataSource(label, default_size(side), lambda size: _read(label, class_name))


def _read(label: str, class_name: str) -> dict[str, Examples]:
    cache = cache_folder("data")
    dataset_class = getattr(torchvision.datasets, class_name)
    parts = {}
    for split in ("train", "test"):
        try:
            with _one_at_a_time(cache / f"{label}.lock"):
                dataset = dataset_class(cache, train=split == "train", download=True)
        except (OSError, RuntimeError, HTTPException) as error:
            raise UserError(
                f"Cannot download {label} into {cache} ({' '.join(str(error).split())}). "
                "If you have a copy, as IDX files or as a folder of images, pass it: --data PATH."
            ) from error
        images = np.asarray(dataset.data)
        images = images[:, None] if images.ndim == 3 else images.transpose(0, 3, 1, 2)
        parts[split] = Examples(np.ascontiguousarray(images), np.asarray(dataset.targets))
    return parts


@contextmanager
def _one_at_a_time(lock: Path) -> Iterator[None]:
    """Workers that start together would download into one file, and read it half written."""
    with ExitStack() as held:
        with suppress(OSError):  # a read-only cache still serves
            held.enter_context(FileLock(lock))
        yield
