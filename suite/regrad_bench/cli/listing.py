"""`regrad list`."""

import click

from regrad_bench.config.grid import grid_names


@click.command(name="list")
def list_names() -> None:
    """List the rules, methods, tasks, models, data sets, grids and papers."""
    from regrad_bench.data import data_names
    from regrad_bench.execution.planning import built_in_names
    from regrad_bench.papers.catalog import PAPERS
    from regrad_bench.tasks.catalog import TASKS
    from regrad_bench.tasks.named import NAMED_TASKS
    from regrad_bench.treatments.catalog import setting_names

    built_in = built_in_names()
    rules = [f"{rule} ({', '.join(setting_names(rule))})" for rule in built_in["rule"]]
    sections = {
        "rules": rules + _installed("rule", built_in["rule"]),
        "methods": built_in["method"] + _installed("method", built_in["method"]),
        "tasks": list(NAMED_TASKS),
        "models": built_in["model"] + _installed("model", built_in["model"]),
        "data": [*data_names(), *TASKS],
        "grids": grid_names(),
        "papers": list(PAPERS),
    }
    formatter = click.HelpFormatter()
    formatter.write_dl([(title, ", ".join(names)) for title, names in sections.items()])
    click.echo(formatter.getvalue(), nl=False)


def _installed(kind: str, built_in: list[str]) -> list[str]:
    """None is loaded, so a broken one cannot spoil the list."""
    from regrad_bench.plugins.loading import group_of, installed

    return [
        f"{name} ({entry.value}{'; ignored: the name is built in' * (name in built_in)})"
        for name, entry in sorted(installed(group_of(kind)).items())
    ]
