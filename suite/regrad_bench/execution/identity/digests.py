"""A cell's digests, as its record keeps them."""

from functools import partial

import regrad
from regrad_bench.execution.environment import regrad_version
from regrad_bench.execution.job import Job
from regrad_bench.plugins.digests import plugin_digests
from regrad_bench.plugins.methods import build_method
from regrad_bench.records import Digests
from regrad_bench.treatments.catalog import RULES, build_rule


def digests_of(job: Job, *, loading: bool = True) -> Digests:
    """This runs the cell's plug-ins. Unless `loading`, unchanged files of data are not read."""
    digests = {"regrad": {"version": regrad_version()}}
    # What a dense baseline needs comes first, so that the rule's code cannot change it.
    digests |= job.task.digests(job.cell, loading)
    for number, part in enumerate(job.rule.summands, start=1):
        if part.name not in RULES:
            found = plugin_digests("rule", str(part), partial(build_rule, part))
            where = f" in part {number}" if job.rule.parts else ""
            digests.setdefault("rule", {}).update({key + where: found[key] for key in found})
    if job.cell.method not in regrad.method_names():
        digests["method"] = plugin_digests("method", job.method, partial(build_method, job.method))
    return digests
