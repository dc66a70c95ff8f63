"""What a record says about the code and the machine that made it."""

import platform
import re
import tomllib
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

import regrad
from regrad_bench.execution.git_state import git_state
from regrad_bench.records import Environment

_PACKAGES = ("torch", "torchvision", "numpy")


def describe_environment(command: str, threads: int | None) -> Environment:
    commit, dirty = git_state(Path(__file__).resolve().parent)
    return Environment(
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        command=command,
        commit=commit,
        dirty=dirty,
        versions={"python": platform.python_version(), "regrad": regrad_version()}
        | {n: version(n) for n in _PACKAGES},
        system=f"{platform.system()} {platform.machine()}",
        cpu=_cpu_name(),
        isa=regrad.cpu_kernel_isa(),
        threads=threads or torch.get_num_threads(),
    )


def regrad_version() -> str:
    try:
        return version("regrad")
    except PackageNotFoundError:  # a checkout that runs in place
        project = Path(__file__).resolve().parents[3] / "pyproject.toml"
        return tomllib.loads(project.read_text(encoding="utf-8"))["project"]["version"]


def on_this_machine(environment: Environment) -> Environment:
    """A run's environment, for a cell that is on another machine than the command."""
    here = describe_environment(environment.command, environment.threads)
    return replace(
        environment, versions=here.versions, system=here.system, cpu=here.cpu, isa=here.isa
    )


def on_device(environment: Environment, device: str) -> Environment:
    """The environment of a cell on `device`: on a GPU, with its name and its libraries."""
    if torch.device(device).type != "cuda":
        return environment
    versions = dict(environment.versions)
    with suppress(PackageNotFoundError):
        versions["triton"] = version("triton")
    if cudnn := torch.backends.cudnn.version():
        versions["cudnn"] = str(cudnn)
    return replace(environment, gpu=torch.cuda.get_device_name(device), versions=versions)


def _cpu_name() -> str:
    with suppress(OSError):
        if name := re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.M):
            return name[1]
    return platform.processor() or platform.machine()
