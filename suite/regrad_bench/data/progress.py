"""The bar that shows while images are read."""

from tqdm import tqdm


def image_bar(description: str, total: int) -> tqdm:
    return tqdm(None, description, total, unit=" images", leave=False, delay=1, disable=None)
