"""The `regrad` command. Each subcommand imports what it needs, so `--help` loads no torch."""

from typing import Any

import click

from regrad_bench.cli import advise, bench, compare, leaderboard, listing, report, reproduce
from regrad_bench.cli.common import BAD_INPUT, INTERRUPTED
from regrad_bench.errors import UserError
from regrad_bench.report.labels import spelled_out

_COMMANDS = [
    advise.advise,
    bench.bench,
    bench.check,
    compare.compare,
    leaderboard.leaderboard,
    listing.list_names,
    report.report,
    reproduce.reproduce,
]


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except UserError as error:
            lines = map(spelled_out, str(error).split("\n"))  # it may quote any name
            click.echo("Error: " + "\n".join(lines), err=True)
            ctx.exit(BAD_INPUT)
        except KeyboardInterrupt:
            click.echo("\nInterrupted.", err=True)
            ctx.exit(INTERRUPTED)


@click.group(cls=_Commands, commands=_COMMANDS)
def main() -> None:
    """Check and measure changes to PyTorch's backward pass."""
