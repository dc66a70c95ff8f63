"""Whether a stored record is still of the experiment that its cell now stands for."""

from collections.abc import Iterable

from regrad_bench.errors import MAX_LISTED, UserError
from regrad_bench.execution.identity.digests import digests_of
from regrad_bench.execution.isolation import isolated
from regrad_bench.execution.job import Job
from regrad_bench.plugins.loading import describe_error
from regrad_bench.records import Digests, Record

_UNKNOWN = "an older regrad stored no digests, and the code, data or weights may have changed"


class Present:
    """The digests that a grid's cells would have now. Each is found once, and only if asked for."""

    def __init__(self) -> None:
        self._found: dict[object, Digests] = {}

    def of(self, job: Job) -> Digests:
        key = job.task, job.cell.size, job.rule_plugin and (str(job.rule), job.method)
        if key not in self._found:
            self._found[key] = isolated(job.task.plugin or job.rule_plugin, _digests_now, job)
        return self._found[key]

    def made(self, job: Job, record: Record) -> Digests | None:
        """What made the record. An older one has no digests, but a built-in cell needs none."""
        if record.digests is not None:
            return record.digests
        if job.rule_plugin or not job.task.is_built_in:
            return None
        return self.of(job) | {"regrad": {"version": record.environment.versions.get("regrad", "")}}

    def changes(self, job: Job, record: Record) -> list[str]:
        """In words; none if the record is of this job."""
        then = self.made(job, record)
        return [_UNKNOWN] if then is None else differences(then, self.of(job))


def differences(then: Digests, now: Digests) -> list[str]:
    found = []
    for part in {**now, **then}:
        old, new = then.get(part, {}), now.get(part, {})
        names = [name for name in {**new, **old} if old.get(name) != new.get(name)]
        if names and part == "regrad":
            found.append(f"regrad was {old.get('version')} and is {new.get('version')}")
        elif part == "weights":
            found += [f"the pretrained {name} changed" for name in names]
        else:
            found += [f"the {part}'s {name} changed" for name in names]
    return found


def mixed(records: Iterable[Record]) -> list[str]:
    """What was edited while a run was under way, so that its records differ in it."""
    first: dict[object, dict[str, str]] = {}
    found = []
    for record in records:
        cell, data = record.cell, (record.cell.data, record.cell.size, record.cell.attack)
        pretrained = "weights" in (record.digests or {})  # it says at which size images are kept
        names = {
            "data": (data, pretrained and cell.model),
            "model": (cell.model, data),
            "rule": cell.rule,
            "method": cell.method,
        }
        for part, digests in (record.digests or {}).items():
            then = first.setdefault((part, repr(names.get(part, (cell.model, data)))), digests)
            found += differences({part: then}, {part: digests})
    return found


def listed(changes: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(changes))
    more = len(distinct) - MAX_LISTED
    return "; ".join(distinct[:MAX_LISTED]) + (f"; and {more} more" if more > 0 else "")


def _digests_now(job: Job) -> Digests:
    try:
        return digests_of(job, loading=False)
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"Cannot tell whether {job.cell.model} on {job.cell.data} has changed: "
            f"{describe_error(error)}"
        ) from error
