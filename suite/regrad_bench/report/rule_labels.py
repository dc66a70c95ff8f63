"""Labels of the user's choice for rules. They are kept beside the records, and are in no cell."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path, PurePath

import msgspec

from regrad_bench.core.atomic_write import atomic_write
from regrad_bench.errors import UserError, unknown
from regrad_bench.records import Record, RuleSpec

LABELS_FILE = "labels.json"
MAX_LABEL = 200
_NEXT_RULE = re.compile(r"\+(?=\s*[^\d\s])")  # not the sign in 1e+3
_NAME_AND_SETTINGS = re.compile(r"(.*?)(?::\s*(\w+\s*=.*))?", re.DOTALL)

_Pattern = tuple[tuple[str, ...], frozenset[tuple[int, str, object]]]  # names; (part, key, value)


@dataclass(frozen=True)
class LabelledRecord(Record):
    labels: Mapping[str, str] = field(default_factory=dict)  # the run's, by rule


def labelled(records: Iterable[Record], labels: Mapping[str, str]) -> list[Record]:
    return [LabelledRecord(**vars(record), labels=labels) for record in records]


def labels_in(record: Record) -> Mapping[str, str]:
    return record.labels if isinstance(record, LabelledRecord) else {}


def label_of(
    rule: RuleSpec, labels: Mapping[str, str], apart_from: Collection[tuple[int, str]] = ()
) -> tuple[str, set[tuple[int, str]]] | None:
    """The label that names most of the rule's settings, and those settings, each by part and key.

    One that names a setting in `apart_from` is passed over.
    """
    found = [
        (label, named)
        for text, label in labels.items()
        if _covers(text, str(rule))
        and (named := {(part, key) for part, key, _ in _pattern(text)[1]}).isdisjoint(apart_from)
    ]
    return max(found, key=lambda each: len(each[1]), default=None)


def read_labels(folder: Path) -> dict[str, str]:
    path = folder / LABELS_FILE
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict[str, str]) if path.exists() else {}
    except (OSError, msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UserError(f"Cannot read {path}, which maps rules to labels: {error}") from error


def with_labels(
    labels: Mapping[str, str], given: Sequence[tuple[str, str]], rules: Iterable[RuleSpec]
) -> dict[str, str]:
    """`labels` after the `given` ones for these rules. An empty label removes the rule's."""
    known = dict.fromkeys(["dense", *map(str, rules)])
    merged = dict(labels)
    for typed, label in given:
        rule = _as_recorded(typed, known)
        if not any(_covers(rule, each) for each in known):
            raise unknown("rule to label", typed, known)
        if len(label := label.strip()) > MAX_LABEL:
            raise UserError(f"A label has at most {MAX_LABEL} characters, not {len(label):,}.")
        if re.search("[\ud800-\udfff]", label):
            raise UserError(f"The label {label!r} is not UTF-8.")
        merged = {text: old for text, old in merged.items() if _pattern(text) != _pattern(rule)}
        if label:
            merged[rule] = label
    owners: dict[str, str] = {}
    for text, label in merged.items():
        if (other := owners.setdefault(label, text)) != text:
            raise UserError(f"{other} and {text} cannot both have the label {label!r}.")
    return merged


def write_labels(folder: Path, labels: Mapping[str, str]) -> None:
    try:
        with atomic_write(folder / LABELS_FILE) as file:
            file.write(msgspec.json.format(msgspec.json.encode(labels)) + b"\n")
    except OSError as error:
        raise UserError(f"Cannot keep the labels in {folder}: {error.strerror}.") from error


def _covers(text: str, rule: str) -> bool:
    (names, settings), (its_names, its_settings) = _pattern(text), _pattern(rule)
    return names == its_names and settings <= its_settings


@lru_cache(maxsize=4096)
def _pattern(text: str) -> _Pattern:
    """However the rule is spelled: 0.10 is 0.1, true is True, and order does not count."""
    parts = _parts(text)
    settings = {
        (number, key.strip(), _value(value.strip()))
        for number, (_, items) in enumerate(parts)
        for key, _, value in (item.partition("=") for item in items.split(",") if item)
    }
    return tuple(name for name, _ in parts), frozenset(settings)


def _parts(text: str) -> list[tuple[str, str]]:
    """Each rule's name and its settings."""
    found = (_NAME_AND_SETTINGS.fullmatch(part.strip()) for part in _NEXT_RULE.split(text))
    return [(each[1], each[2] or "") for each in found if each]


def _as_recorded(text: str, rules: Iterable[str]) -> str:
    """Each file keeps just the folders that tell it from another in these rules."""
    names = {name for rule in rules for name, _ in _parts(rule)}

    def shortened(name: str) -> str:
        path = PurePath(name).parts
        ends = ("/".join(path[start:]) for start in range(len(path)))
        return next((end for end in ends if end in names), name)

    return "+".join(shortened(name) + (items and f":{items}") for name, items in _parts(text))


def _value(text: str) -> object:
    with suppress(ValueError):
        return repr(float(text))
    return text.lower() if text.lower() in ("true", "false") else text
