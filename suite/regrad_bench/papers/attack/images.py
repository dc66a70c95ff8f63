"""Images that each have a target class, laid out as in the NIPS 2017 competition."""

import csv
import io
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import charset_normalizer
import numpy as np
import torch
from torch import Tensor

from regrad_bench.core.paths import typed_path
from regrad_bench.core.privacy import folder_name
from regrad_bench.data.image_folder import decode_image, survey_files
from regrad_bench.errors import UserError

DEFAULT_SIZE = 224
MAX_BYTES = 8 * 2**30  # an attack's images are not streamed
TABLE, COLUMNS = "images.csv", ("ImageId", "TrueLabel", "TargetClass")
SEPARATORS, MAX_HEADER = ",;\t|", 1000  # the characters in which the separator is sought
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
        if (num_bytes := 3 * size**2 * len(self.files)) > MAX_BYTES:
            raise UserError(
                f"{self.label} would take {num_bytes / 2**30:,.1f} GiB of memory, "
                f"and the limit is {MAX_BYTES / 2**30:g} GiB. Attack fewer images."
            )
        paths = list(map(str, self.files))
        window = survey_files(paths, self.label).window
        images = np.stack([decode_image(path, size, 3, window) for path in paths])
        return torch.from_numpy(images).contiguous()


class _Row(NamedTuple):
    where: str
    image: str
    label: str
    target: str


def find_targeted_images(source: str | None, count: int | None) -> TargetedImages:
    """The first `count` images, or all of them. Their pixels are not read yet."""
    if source is None:
        raise UserError(f"An attack needs images with target classes. {HOW_TO_GET}")
    folder = typed_path(source)
    rows = _read_table(folder / TABLE)
    if len(rows) < (count or 1):
        raise UserError(
            f"{folder / TABLE} lists {len(rows)} images, and the attack needs {count or 1}."
        )
    files, labels, targets = [], [], []
    for where, image, label, target in rows[:count]:
        files.append(file := folder / "images" / f"{image}.png")
        if not file.is_file():
            raise UserError(f"{where} lists {file}, which is not there. {HOW_TO_GET}")
        labels.append(_class(label, f"{where}: TrueLabel"))
        targets.append(_class(target, f"{where}: TargetClass"))
    return TargetedImages(
        folder_name(folder.resolve()), files, torch.tensor(labels), torch.tensor(targets)
    )


def _read_table(path: Path) -> list[_Row]:
    if not path.is_file():
        raise UserError(f"There is no {path}. {HOW_TO_GET}")
    try:
        decoded = charset_normalizer.from_path(path).best()
        if decoded is None:
            raise UserError(f"{path} is not text. Save it as CSV in UTF-8.")
        text = io.StringIO(str(decoded), newline=None)
        separator = _separator(text.getvalue(), path)
        # Strict, or a quote that is never closed would swallow the rows after it.
        lines = csv.reader(text, delimiter=separator, skipinitialspace=True, strict=True)
        header = next(lines)
        places = _places(header, path)
        rows = []
        for line in lines:
            where, cells = f"{path}, line {lines.line_num}", [cell.strip() for cell in line]
            if any(cells[len(header) :]):
                raise UserError(
                    f"{where} has {len(cells)} cells for {len(header)} columns. "
                    f"Put quotes around a cell that holds {separator!r}."
                )
            if any(wanted := [cells[at] if at < len(cells) else "" for at in places]):
                rows.append(_Row(where, *wanted))
        return rows
    except (OSError, csv.Error) as error:
        raise UserError(f"{path} cannot be read as a table: {error}") from error


def _separator(text: str, path: Path) -> str:
    header = text.partition("\n")[0]
    try:
        return csv.Sniffer().sniff(header[:MAX_HEADER], SEPARATORS).delimiter
    except csv.Error:
        raise UserError(
            f"The first line of {path} must name the columns {', '.join(COLUMNS)}, "
            f"and reads {header!r:.80}."
        ) from None


def _places(header: list[str], path: Path) -> list[int]:
    names = [name.strip().lower() for name in header]
    for column in COLUMNS:
        if names.count(column.lower()) != 1:
            raise UserError(
                f"The first line of {path} must name one column {column}, "
                f"and reads {', '.join(header)!r:.80}."
            )
    return [names.index(column.lower()) for column in COLUMNS]


def _class(text: str, where: str) -> int:
    if not (found := re.fullmatch(r"([1-9][0-9]{0,8})(\.0)?", text)):  # pandas may write 306.0
        raise UserError(f"{where} counts classes from 1, in plain digits, and has {text!r}.")
    return int(found[1]) - 1
