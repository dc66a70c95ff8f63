"""Records as they may be sent. Reports clean them again, as older ones hold what was typed."""

import shlex
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from regrad_bench.core.privacy import cleaned, masked
from regrad_bench.core.private_settings import Aliases, secrets_in
from regrad_bench.records import Cell, Record, RuleSpec

_TRACEBACK = "Traceback (most recent call last)"


def shareable(records: Sequence[Record]) -> list[Record]:
    """Without credentials and users' names. Cells that differed still differ."""
    texts = {text for record in records for text in _texts(record.cell)}
    aliases, secrets = Aliases(texts), secrets_in(texts)
    commands = {
        command: shareable_command(command)
        for command in {record.environment.command for record in records}
    }
    return [
        replace(
            record,
            cell=_shareable_cell(record.cell, aliases),
            reason=shareable_reason(record.reason, secrets),
            environment=replace(record.environment, command=commands[record.environment.command]),
            methods={layer: _name(method, aliases) for layer, method in record.methods.items()},
        )
        for record in records
    ]


def shareable_reason(reason: str, secrets: Iterable[str] = ()) -> str:
    """Of a traceback in it, as a DataLoader's errors have, only the last line stays."""
    if _TRACEBACK in reason:
        reason = reason.strip().splitlines()[-1]
    return cleaned(reason, secrets)


def shareable_command(command: str) -> str:
    with suppress(ValueError):  # not a shell's words
        words = shlex.split(command)
        aliases = Aliases(words)
        public = [_name(word, aliases) for word in words]
        return command if public == words else shlex.join(public)
    return cleaned(command)


def _texts(cell: Cell) -> tuple[str, ...]:
    return cell.model, *map(str, cell.rule.summands), cell.method, cell.task or ""


def _shareable_cell(cell: Cell, aliases: Aliases) -> Cell:
    rule = RuleSpec.sum([_shareable_rule(part, aliases) for part in cell.rule.summands])
    model, method = (_name(text, aliases) for text in (cell.model, cell.method))
    if cell.task:  # a user's is also its data
        task = _name(cell.task, aliases)
        cell = replace(cell, task=task, data=task if cell.data == cell.task else cell.data)
    return replace(cell, model=model, rule=rule, method=method)


def _shareable_rule(rule: RuleSpec, aliases: Aliases) -> RuleSpec:
    settings = {
        name: value if (alias := aliases.of_value(name, str(value))) == str(value) else alias
        for name, value in rule.settings.items()
    }
    return RuleSpec(rule.name, settings)


def _name(text: str, aliases: Aliases) -> str:
    return masked(aliases.of(text))
