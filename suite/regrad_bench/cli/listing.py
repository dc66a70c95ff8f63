"""`regrad list`."""

import click

from regrad_bench.grid import grid_names


@click.command(name="list")
def list_names() -> None:
    """List the rules, methods, models, data sets, grids and papers."""
    import regrad
    from regrad_bench.data import data_names
    from regrad_bench.models import model_names
    from regrad_bench.papers import PAPERS
    from regrad_bench.rule_specs import RULES, setting_names

    sections = {
        "rules": [f"{rule} ({', '.join(setting_names(rule))})" for rule in RULES],
        "methods": regrad.method_names(),
        "models": model_names(),
        "data": data_names(),
        "grids": grid_names(),
        "papers": list(PAPERS),
    }
    formatter = click.HelpFormatter()
    formatter.write_dl([(title, ", ".join(names)) for title, names in sections.items()])
    click.echo(formatter.getvalue(), nl=False)
