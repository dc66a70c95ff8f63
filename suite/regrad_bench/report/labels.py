"""Naming and grouping cells by their settings."""

from collections.abc import Collection, Sequence

from regrad_bench.records import Record

RECIPE = ("epochs", "lr", "seeds", "optimizer", "test_at", "augment", "normalise")


def settings(record: Record, without: Collection[str] = ()) -> dict[str, str]:
    """Each setting of a cell, in words. Leaving out "rule" leaves out "rule.keep" and the like."""
    cell, environment = record.cell, record.environment
    words = {
        "model": cell.model,
        "data": cell.data,
        "size": f"{cell.size} px",
        "batch": f"batch {cell.batch}",
        "rule": cell.rule.name,
        **{f"rule.{key}": f"{key}={value}" for key, value in sorted(cell.rule.settings.items())},
        "layers": f"layers {' '.join(cell.layers)}" if cell.layers else "default layers",
        "method": cell.method,
        "device": cell.device,
        "dtype": cell.dtype,
        "launch": "in CUDA graphs" if cell.launch == "graph" else "",
        "epochs": counted(cell.recipe.epochs, "epoch"),
        "lr": f"lr {cell.recipe.lr:g}",
        "seeds": f"seeds {' '.join(map(str, cell.recipe.seeds))}",
        "optimizer": "" if cell.recipe.optimizer == "sgd" else cell.recipe.optimizer,
        "test_at": "tested at its best" if cell.recipe.test_at == "best" else "",
        "augment": "augmented" if cell.recipe.augment else "",
        "normalise": "" if cell.recipe.normalise else "pixels 0–1",
        "cpu": environment.cpu,
        "threads": counted(environment.threads, "thread"),
    }
    if attack := cell.attack:
        words |= {"epochs": counted(attack.iterations, "iteration"), "lr": ""}
        words |= {"data": f"{counted(attack.images, 'image')} of {cell.data}"}
    return {
        key: text
        for key, text in words.items()
        if text and key not in without and key.partition(".")[0] not in without
    }


def rule_words(record: Record) -> str:
    return ", ".join(text for key, text in settings(record).items() if key.startswith("rule"))


def printable(text: str) -> str:
    """On one line, and with nothing unseen in it."""
    return spelled_out(" ".join(text.split()))


def spelled_out(text: str) -> str:
    """Control characters as escapes such as \\x1b: raw, they could move a cursor or flip text."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def shared(records: Sequence[Record], without: Collection[str] = ()) -> dict[str, str]:
    """The settings that all of `records` have in common."""
    first, *others = (settings(record, without) for record in records)
    return {key: text for key, text in first.items() if all(o.get(key) == text for o in others)}


def differences(records: Sequence[Record], without: Collection[str] = ()) -> list[str]:
    """For each record, the settings that not all of `records` share. It may be empty."""
    hidden = shared(records).keys()
    return [
        ", ".join(text for key, text in settings(record, without).items() if key not in hidden)
        for record in records
    ]


def grouped(records: Sequence[Record], *varying: str) -> list[list[Record]]:
    """Groups whose cells are alike in every setting but the `varying` ones."""
    groups: dict[tuple, list[Record]] = {}
    for record in records:
        groups.setdefault(tuple(settings(record, varying).items()), []).append(record)
    return list(groups.values())


def idle_recipe(records: Sequence[Record], without: Collection[str] = ()) -> tuple[str, ...]:
    """What to leave unsaid where nothing is trained: the recipe, unless it alone differs."""
    needed = len(grouped(records, *without, *RECIPE)) < len(grouped(records, *without))
    return () if needed else RECIPE
