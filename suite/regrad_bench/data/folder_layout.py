"""Which files of an image folder are in which split and class."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from regrad_bench.data.folder_tree import Folder
from regrad_bench.data.split_folders import class_name, split_folders, unwrapped
from regrad_bench.errors import UserError

Classes = dict[str, list[str]]  # the paths of each class's images
Skipped = dict[str, list[str]]  # paths by the reason why they are left out


@dataclass(frozen=True)
class FolderLayout:
    splits: dict[str, Classes]
    skipped: Skipped  # only what looks like images that were meant to be read


def find_layout(path: Path) -> FolderLayout | None:
    """None if `path` has no classes of images."""
    root, skipped = Folder(path), defaultdict[str, list[str]](list)
    folders = split_folders(root)
    if folders["train"] is not root:
        for other in root.subfolders:
            if other not in folders.values() and other.count:
                skipped["beside the splits, and not named as one"].append(str(other.path))
        folders = {split: unwrapped(folder) for split, folder in folders.items()}
    splits = {split: _classes(folder, skipped) for split, folder in folders.items()}
    if not any(files for classes in splits.values() for files in classes.values()):
        return None
    _check_classes(folders, splits)
    return FolderLayout(splits, skipped)


def _classes(split: Folder, skipped: Skipped) -> Classes:
    skipped["in no class folder"] += split.images
    folders: dict[str, Folder] = {}
    for folder in split.subfolders:
        if (name := class_name(folder)) in folders:
            skipped["a class's name in a second Unicode form"].append(str(folders[name].path))
        folders[name] = folder
    return {name: _class_images(folder, skipped) for name, folder in folders.items()}


def _class_images(folder: Folder, skipped: Skipped) -> list[str]:
    """Links to folders often lead to the same images again, so they count only on their own."""
    links: list[Folder] = []
    if images := list(folder.walk(links)):
        reason = "a link to a folder, in a class with images of its own"
        skipped[reason] += (str(link.path) for link in links)
        return images
    seen = [folder.path.resolve()]
    for link in links:  # which grows as more are found
        target = link.path.resolve()
        if not any(target.is_relative_to(each) or each.is_relative_to(target) for each in seen):
            seen.append(target)
            images += link.walk(links)
        else:
            skipped["a link that overlaps a folder already read"].append(str(link.path))
    return images


def _check_classes(folders: dict[str, Folder], splits: dict[str, Classes]) -> None:
    train = splits["train"]
    if empty := [name for name, files in train.items() if not files]:
        path = folders["train"].path / empty[0]
        raise UserError(f"The class folder {path} has no images.")
    if len(train) < 2:
        raise UserError(
            f"{folders['train'].path} needs a subfolder for each of at least two classes, "
            f"and has {', '.join(map(repr, train)) or 'none'}."
        )
    for split, classes in splits.items():
        present = [name for name, files in classes.items() if files]
        if not present:
            raise UserError(f"{folders[split].path} has no class folders with images in them.")
        if extra := [name for name in present if name not in train]:
            raise UserError(
                f"{folders[split].path} has classes that {folders['train'].path} lacks: "
                f"{', '.join(map(repr, extra))}."
            )
