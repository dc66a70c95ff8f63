"""The bar that shows while images are read."""

from typing import Any

from regrad_bench.core.progress import progress_bar


def image_bar(description: str, total: int) -> Any:
    return progress_bar(desc=description, total=total, unit=" images", leave=False, delay=1)
