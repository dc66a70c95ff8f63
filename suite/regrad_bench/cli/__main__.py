"""`python -m regrad_bench.cli` is the `regrad` command, for a checkout that is not installed."""

from regrad_bench.cli import main

main(prog_name="regrad")
