"""What, other than the code, differs between two runs."""

from collections.abc import Sequence

from regrad_bench.compare.matching import Pair
from regrad_bench.records import Environment

HARDWARE = "The hardware differs, so speed-ups and memory may move for that alone"
SOFTWARE = "Versions differ, and the dense baseline may have changed with them"


def machine_warnings(pairs: Sequence[Pair]) -> list[str]:
    """Pair by pair, since the cells of one run may come from several machines."""
    found: dict[str, dict[str, None]] = {HARDWARE: {}, SOFTWARE: {}}
    for a, b in pairs:
        for warning, old, new in (
            (HARDWARE, _hardware(a.environment), _hardware(b.environment)),
            (SOFTWARE, a.environment.versions, b.environment.versions),
        ):
            for name in old | new:
                if (before := old.get(name, "none")) != (after := new.get(name, "none")):
                    found[warning][f"{name} {before} → {after}"] = None
    return [f"{warning}: {'; '.join(facts)}." for warning, facts in found.items() if facts]


def _hardware(environment: Environment) -> dict[str, str]:
    return {
        "processor": environment.cpu,
        "threads": str(environment.threads),
        "GPU": environment.gpu or "none",
        "CPU kernel": environment.isa or "none",
        "system": environment.system,
    }
