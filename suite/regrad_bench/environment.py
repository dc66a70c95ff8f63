"""What a record says about the code and the machine that made it."""

import platform
import re
import subprocess
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import torch

import regrad
from regrad_bench.records import Environment

_PACKAGES = ("regrad", "torch", "torchvision", "numpy")


def describe_environment(command: str, threads: int | None) -> Environment:
    commit, dirty = checkout_state(Path(__file__).resolve().parent)
    return Environment(
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        command=command,
        commit=commit,
        dirty=dirty,
        versions={"python": platform.python_version()} | {n: version(n) for n in _PACKAGES},
        system=f"{platform.system()} {platform.machine()}",
        cpu=_cpu_name(),
        isa=regrad.cpu_kernel_isa(),
        threads=threads or torch.get_num_threads(),
    )


def checkout_state(package: Path) -> tuple[str | None, bool | None]:
    """The commit that `package` comes from, and whether the source differs from it."""
    try:
        # Fails for an installed copy, even one in a venv inside somebody else's repository.
        _git(package, "ls-files", "--error-unmatch", "__init__.py")
        changes = _git(package, "status", "--porcelain", "--", ":/methods", ":/suite")
        return _git(package, "rev-parse", "HEAD"), bool(changes)
    except (OSError, subprocess.CalledProcessError):
        return None, None


def _git(folder: Path, *args: str) -> str:
    command = ["git", "--no-optional-locks", *args]
    return subprocess.check_output(command, cwd=folder, stderr=subprocess.PIPE, text=True).strip()


def _cpu_name() -> str:
    with suppress(OSError):
        if name := re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.M):
            return name[1]
    return platform.processor() or platform.machine()
