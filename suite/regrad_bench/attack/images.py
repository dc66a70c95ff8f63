"""Images that each have a target class, laid out as in the NIPS 2017 competition."""

import csv
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor

from regrad_bench.data.splits import check_fits_in_memory
from regrad_bench.errors import UserError
from regrad_bench.paths import typed_path

DEFAULT_SIZE = 224
TABLE, CLASS_COLUMNS = "images.csv", ("TrueLabel", "TargetClass")
HOW_TO_GET = (
    f"The NIPS 2017 images are the folder `dataset` of github.com/ZhengyuZhao/Targeted-Transfer, "
    f"with {TABLE} and images/ in it. Pass that folder as --data."
)


@dataclass(frozen=True)
class TargetedImages:
    label: str
    files: list[Path]
    labels: Tensor  # from 0, as are the targets
    targets: Tensor

    def read(self, size: int) -> Tensor:
        """As uint8 NCHW."""
        check_fits_in_memory(self.label, 3 * size**2 * len(self.files), "Attack fewer images.")
        return torch.stack([_read_image(file, size) for file in self.files])


def find_targeted_images(source: str | None, count: int | None) -> TargetedImages:
    """The first `count` images, or all of them. Their pixels are not read yet."""
    if source is None:
        raise UserError(f"An attack needs images with target classes. {HOW_TO_GET}")
    folder = typed_path(source)
    table = _read_table(folder / TABLE)
    if len(table) < (count or 1):
        raise UserError(
            f"{folder / TABLE} lists {len(table)} images, and the attack needs {count or 1}."
        )
    table = table[:count]
    files = [folder / "images" / f"{name}.png" for name in table["ImageId"]]
    if missing := [file for file in files if not file.is_file()]:
        raise UserError(f"{TABLE} lists {missing[0]}, which is not there. {HOW_TO_GET}")
    labels, targets = (_classes(table[column], folder / TABLE) for column in CLASS_COLUMNS)
    return TargetedImages(folder.resolve().name, files, labels, targets)


def _read_table(path: Path) -> pd.DataFrame:
    if not path.is_file():
        raise UserError(f"There is no {path}. {HOW_TO_GET}")
    try:
        # The columns that are read are ASCII, so the encoding of the authors' names is no matter.
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            table = pd.read_csv(file, sep=None, engine="python", dtype=str, index_col=False)
    except (OSError, ValueError, csv.Error) as error:
        raise UserError(f"{path} cannot be read as a table in UTF-8: {error}") from error
    spelling = {name.lower(): name for name in ("ImageId", *CLASS_COLUMNS)}
    table = table.rename(columns=lambda name: spelling.get(name.strip().lower(), name))
    for name in spelling.values():
        if list(table.columns).count(name) != 1:
            raise UserError(f"The first line of {path} must name one column {name}, in UTF-8.")
    table = table[list(spelling.values())].fillna("").map(str.strip)
    return table[table.ne("").any(axis=1)]


def _classes(column: pd.Series, path: Path) -> Tensor:
    if len(bad := column[~column.str.fullmatch("[1-9][0-9]{0,8}")]):
        raise UserError(f"{path}: {column.name} counts classes from 1, and has {bad.iloc[0]!r}.")
    return torch.tensor([int(text) - 1 for text in column])


def _read_image(path: Path, size: int) -> Tensor:
    try:
        with Image.open(path) as image:
            return pil_to_tensor(ImageOps.fit(image.convert("RGB"), (size, size)))
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise UserError(f"Cannot read the image {path}: {error}") from error
