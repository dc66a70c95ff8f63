"""Whether the subfolders of a set are its splits or its classes.

Structure decides: a split's images lie in subfolders, which the other splits have too. Names only
say which split is which. Where the two leave a doubt, the user is asked.
"""

import re
import unicodedata
from collections import Counter

from regrad_bench.data.folder_tree import Folder
from regrad_bench.data.splits import SPLIT_OF_WORD
from regrad_bench.errors import UserError

_FILLER = r"(?:data|set|split|image|img|file|fold)s?"
_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(SPLIT_OF_WORD)})(?:{_FILLER})*(?![a-z])")


def class_name(folder: Folder) -> str:
    """macOS and Linux spell the same accented name with different code points."""
    return unicodedata.normalize("NFC", folder.name)


def split_folders(root: Folder) -> dict[str, Folder]:
    """By split. Where the subfolders are classes, `root` itself is the one to train on."""
    folders = root.subfolders
    nested = [folder for folder in folders if _is_nested(folder)]
    alike = _with_shared_subfolders(nested) if _size(nested) > _size(folders) / 2 else []
    named = [folder for folder in nested if "train" in folder.name.lower()]
    exact = [folder for folder in named if folder.name.lower() in SPLIT_OF_WORD]
    if len(trains := exact or named) == 1:
        train = trains[0]
        others = [folder for folder in folders if folder is not train]
        if held_out := _held_out(train, others):
            return {"train": train} | held_out
        rest = [folder for folder in others if _size([folder])]
        if not rest or (exact and len(nested) == 1 and _size([train]) > _size(rest)):
            return {"train": train}
    if alike or exact:
        raise _ambiguous(root, alike or folders)
    _check_are_classes(root)
    return {"train": root}


def _size(folders: list[Folder]) -> int:
    """The number of images. Unlike `count`, it follows the links that may be classes."""
    return sum(len(each.images) + sum(sub.count for sub in each.subfolders) for each in folders)


def _is_nested(folder: Folder) -> bool:
    return _size([folder]) > 2 * len(folder.images)


def unwrapped(split: Folder) -> Folder:
    """Unpacking train.zip often gives train/train/, or train/images/. One class is no split."""
    inner = split.subfolders
    return inner[0] if len(inner) == 1 and _is_wrapper(split, inner[0]) else split


def _is_wrapper(outer: Folder, inner: Folder) -> bool:
    named_so = inner.name == outer.name or re.fullmatch(_FILLER, inner.name.lower())
    return bool(named_so and inner.subfolders)


def _with_shared_subfolders(folders: list[Folder]) -> list[Folder]:
    """Empty unless one has most of its images in two or more subfolders that others have too."""
    inside = {folder: unwrapped(folder).subfolders for folder in folders}
    uses = Counter(class_name(sub) for subs in inside.values() for sub in subs)
    shared = {
        folder: [sub for sub in subs if uses[class_name(sub)] > 1]
        for folder, subs in inside.items()
    }
    if any(len(subs) > 1 and 2 * _size(subs) > _size(inside[f]) for f, subs in shared.items()):
        return [folder for folder in folders if shared[folder]]
    return []


def _held_out(train: Folder, others: list[Folder]) -> dict[str, Folder]:
    """The validation and test splits. `test` wins over `test_hard`, and `val` over `eval`."""
    before, *_, after = re.split("train(?:ing)?", train.name.lower())
    found: dict[str, dict[Folder, tuple[bool, bool]]] = {"validation": {}, "test": {}}
    for folder in others:
        core = folder.name.lower().removeprefix(before).removesuffix(after)
        word = core if core in SPLIT_OF_WORD else _split_word(folder.name)
        if word and SPLIT_OF_WORD[word] in found:
            rank = word == core, word.startswith(("val", "test"))
            if all(rank) or _is_nested(folder):
                found[SPLIT_OF_WORD[word]][folder] = rank
    splits = {}
    for split, ranks in found.items():
        best = [folder for folder, rank in ranks.items() if rank == max(ranks.values())]
        if len(best) > 1:
            raise UserError(
                f"Both {best[0].path} and {best[1].path} look like the {split} set. Keep one."
            )
        if best:
            splits[split] = best[0]
    return splits


def _split_word(name: str) -> str | None:
    found = _SPLIT_WORD.search(re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return found[1] if found else None


def _check_are_classes(root: Folder) -> None:
    folders = root.subfolders
    for folder in folders:
        if any(SPLIT_OF_WORD.get(sub.name.lower()) == "train" for sub in folder.subfolders):
            raise UserError(
                f"{folder.path} looks like a data set, not like a class. Pass that folder."
            )
    splits = {folder: split for folder in folders if (split := _only_a_split(folder.name))}
    nested = [folder for folder in splits if _is_nested(folder)]
    if nested and "train" not in splits.values():
        raise UserError(f"{nested[0].path} has no train folder beside it.")
    if "train" in splits.values() and (len(splits) > 1 or len(folders) == 1):
        train = next(folder for folder, split in splits.items() if split == "train")
        raise UserError(
            f"Found no data set in {root.path}: {train.name} looks like a split, "
            "and needs a subfolder of images for each class."
        )


def _only_a_split(name: str) -> str | None:
    """The split, for a name that says nothing else: `test1` or `train_images`."""
    return SPLIT_OF_WORD.get(re.sub(rf"{_FILLER}|[\W\d_]", "", name.lower()))


def _ambiguous(root: Folder, folders: list[Folder]) -> UserError:
    names = ", ".join(folder.name for folder in folders[:3]) + (", …" if folders[3:] else "")
    return UserError(
        f"The folders in {root.path} ({names}) could be splits or classes. If they are splits, "
        "name them train, val and test. If they are classes, move them into "
        "a new folder named train, with nothing beside it."
    )
