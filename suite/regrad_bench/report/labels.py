"""Naming and grouping cells by their settings."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from regrad_bench.records import NO_METHOD, Record, RuleSpec
from regrad_bench.report.rule_labels import label_of, labels_in

RECIPE = (
    *("epochs", "lr", "seeds", "optimizer", "test_at", "augment", "normalise"),
    *("weight_decay", "head_lr", "budgets", "tune"),
)
SUBSETS = {"per_class": "training", "validation_per_class": "validation", "test_per_class": "test"}
OF_A_TASK = ("network", "data", "size", "batch", *SUBSETS, *RECIPE)  # its name stands for them
DEFAULT_LAYERS = "default layers"
RULE_AND_HOW = ("rule", "method", "layers")


def settings(
    record: Record, without: Collection[str] = (), *, labelled: bool = True
) -> dict[str, str]:
    """Each setting of a cell, in words. Leaving out "rule" leaves out "rule.keep" and the like."""
    cell, recipe, environment = record.cell, record.cell.recipe, record.environment
    words = {
        "model": subject(record),
        "network": "" if cell.model == subject(record) else cell.model,
        "data": "" if cell.data == cell.task else cell.data,
        "size": f"{cell.size} px" if cell.size else "",
        **{
            key: f"{count:,} {split} images a class"
            for key, split in SUBSETS.items()
            if (count := getattr(cell, key))
        },
        "batch": f"batch {cell.batch}",
        **_rule_settings(record.cell.rule, labels_in(record) if labelled else {}, without),
        "layers": f"layers {' '.join(cell.layers)}" if cell.layers else DEFAULT_LAYERS,
        "method": cell.method,
        "device": cell.device,
        "dtype": cell.dtype,
        "autocast": "under autocast" if cell.autocast else "",
        "compile": "compiled" if cell.compile else "",
        "launch": "in CUDA graphs" if cell.launch == "graph" else "",
        "trials": f"timed in {counted(cell.trials, 'trial')}" if cell.trials else "",
        "epochs": counted(recipe.epochs, "epoch"),
        "lr": f"lr {recipe.lr:g}",
        "head_lr": "" if recipe.head_lr is None else f"head lr {recipe.head_lr:g}",
        "seeds": f"seed{'s' * (len(recipe.seeds) > 1)} {' '.join(map(str, recipe.seeds))}",
        "optimizer": "" if recipe.optimizer == "sgd" else recipe.optimizer,
        "weight_decay": "" if recipe.weight_decay is None else f"decay {recipe.weight_decay:g}",
        "budgets": f"budgets {_numbers(recipe.budgets)}" if recipe.budgets[1:] else "",
        "tune": f"tuned over lr × {_numbers(sorted({1, *recipe.tune}))}" if recipe.tune else "",
        "test_at": "tested at its best" if recipe.test_at == "best" else "",
        "augment": "augmented" if recipe.augment else "",
        "normalise": "" if recipe.normalise else "pixels 0–1",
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


def subject(record: Record) -> str:
    return record.cell.task or record.cell.model


def rule_settings(record: Record) -> dict[str, bool | int | float | str]:
    """Their values, under the keys that `settings` gives them."""
    return {
        _key(number, key): value
        for number, part in enumerate(record.cell.rule.summands)
        for key, value in part.settings.items()
    }


def rule_words(record: Record) -> str:
    return joined(_rule_settings(record.cell.rule, labels_in(record)))


def rule_label(record: Record) -> str | None:
    """With the settings that the user's label does not stand for."""
    return rule_words(record) if label_of(record.cell.rule, labels_in(record)) else None


def dense_name(record: Record) -> str:
    return joined(_rule_settings(RuleSpec("dense", {}), labels_in(record)))


def rule_names(records: Sequence[Record]) -> list[str]:
    """Each one's rule, with its method and its layers if those differ."""
    keys = ["method"] * has_methods(records)
    keys += ["layers"] * (len({record.cell.layers for record in records}) > 1)
    names = []
    for record in records:
        words = settings(record)
        others = [words[key] for key in keys if words[key] not in (NO_METHOD, DEFAULT_LAYERS)]
        names.append(", ".join([rule_words(record), *others]))
    return names


def has_methods(records: Sequence[Record]) -> bool:
    """Whether there are several to tell apart."""
    return len({record.cell.shown_method for record in records} - {NO_METHOD}) > 1


def joined(words: Mapping[str, str]) -> str:
    parts = ((" " if key.endswith("+") else ", ") + text for key, text in words.items())
    return "".join(parts).removeprefix(",").removeprefix(" ")


def _key(part: int, setting: str) -> str:
    return f"rule.{part}.{setting}" if part else f"rule.{setting}"


def _rule_settings(
    rule: RuleSpec, labels: Mapping[str, str], without: Collection[str] = ()
) -> dict[str, str]:
    """A label takes the place of the names, and of the settings that it was given for."""
    parts = list(enumerate(rule.summands))
    varying = [(n, key) for n, part in parts for key in part.settings if _key(n, key) in without]
    label, named = label_of(rule, labels, varying) or ("", set())
    words = {"rule": label or parts[0][1].name}
    for number, part in parts:
        if number and not label:
            words[f"rule.{number}+"] = f"+ {part.name}"
        for key, value in sorted(part.settings.items()):
            if (number, key) not in named:
                words[_key(number, key)] = f"{key}={value}"
    return words


def _numbers(values: Sequence[float]) -> str:
    return " ".join(f"{value:g}" for value in values)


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


def task_settings(records: Sequence[Record]) -> dict[str, dict[str, str]]:
    """By task, what its name stands for: those of its settings that its cells all have."""
    by_task = defaultdict(list)
    for record in records:
        if record.cell.task:
            by_task[record.cell.task].append(record)
    return {
        task: {key: text for key, text in shared(cells).items() if key in OF_A_TASK}
        for task, cells in by_task.items()
    }


def differences(records: Sequence[Record], without: Collection[str] = ()) -> list[str]:
    """For each record, the settings that not all of `records` share. It may be empty."""
    if not records:
        return []
    hidden = {*shared(records, without), *(() if has_methods(records) else ["method"])}
    of_task, names = task_settings(records), []
    for record in records:
        unsaid = hidden.union(of_task.get(record.cell.task or "", ()))
        words = settings(record, without)
        names.append(joined({key: text for key, text in words.items() if key not in unsaid}))
    return names


def grouped(records: Sequence[Record], *varying: str) -> list[list[Record]]:
    """Groups whose cells are alike in every setting but the `varying` ones."""
    groups: dict[tuple, list[Record]] = {}
    for record in records:
        alike = tuple(settings(record, varying, labelled=False).items())
        groups.setdefault(alike, []).append(record)
    return list(groups.values())


def idle_recipe(records: Sequence[Record], without: Collection[str] = ()) -> tuple[str, ...]:
    """What to leave unsaid where nothing is trained: the recipe, unless it alone differs."""
    needed = len(grouped(records, *without, *RECIPE)) < len(grouped(records, *without))
    return () if needed else RECIPE
