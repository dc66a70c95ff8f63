import pytest
import torch

import regrad

RATES = []


@pytest.fixture(autouse=True)
def arithmetic_rate(benchmark):
    yield
    if benchmark.stats and (flop := benchmark.extra_info.get("flop")):
        RATES.append(f"{benchmark.name}: {flop / benchmark.stats.stats.median / 1e9:.0f}")


def pytest_terminal_summary(terminalreporter):
    if RATES:
        machine = f"{regrad.cpu_kernel_isa()}, {torch.get_num_threads()} threads"
        terminalreporter.section(f"GFLOP/s on the kept work, selection included ({machine})")
        terminalreporter.line("\n".join(RATES))
