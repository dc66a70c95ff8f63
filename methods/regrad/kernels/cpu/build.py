"""Compile the kernel on first use, into a cache that processes can share."""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch

SOURCES = Path(__file__).parent / "src"
_FLAGS = ["-std=c++17", "-O3", "-ffp-contract=fast", "-fPIC", "-fvisibility=hidden", "-pthread"]
# macOS says "arm64", and its compilers already assume NEON's dot product.
_NATIVE = {"x86_64": "-march=native", "amd64": "-march=native", "aarch64": "-mcpu=native"}
_INSTALL = (
    "Install g++ or clang++ (`apt install g++`, `dnf install gcc-c++`, `xcode-select --install`), "
    "or set CXX to one"
)


class BuildError(RuntimeError):
    """The kernel could not be compiled or loaded."""


@cache
def library(main: Path | None = None) -> ctypes.CDLL | BuildError:
    """The loaded kernel, or why there is none. Either is found once in a process.

    `main` is the source file of another library, which may include the headers in SOURCES.
    """
    try:
        return _load(_command(), main or SOURCES / "kernel.cpp")
    except BuildError as error:
        return error
    except OSError as error:
        return BuildError(f"{error}. REGRAD_CACHE sets the folder that the kernel is built in")


def _command() -> list[str]:
    named = shlex.split(os.environ.get("CXX", ""))
    options = [named] if named else [["c++"], ["g++"], ["clang++"]]
    compiler = next((option for option in options if shutil.which(option[0])), None)
    if compiler is None:
        tried = ", ".join(option[0] for option in options)
        raise BuildError(f"no C++ compiler was found (tried {tried}). {_INSTALL}")
    native = _NATIVE.get(platform.machine().lower(), "")
    return [*compiler, *_FLAGS, *shlex.split(os.environ.get("REGRAD_CXXFLAGS", native))]


def _load(command: list[str], main: Path) -> ctypes.CDLL:
    # The predefined macros name the compiler's version and every CPU feature that it will use.
    macros = sorted(_run([*command, "-x", "c++", "-E", "-dM", os.devnull]).splitlines())
    files = {*SOURCES.glob("*.h"), *main.parent.glob("*.[ch]*")}
    sources = [source.read_bytes() for source in sorted(files)]
    key = hashlib.sha256(repr((command, macros, sources, torch.__version__)).encode())
    path = _cache_folder() / f"{main.stem}-{key.hexdigest()[:24]}.so"
    if not _is_whole(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        # The file appears by one rename, so a rival or killed build never shows half of it.
        with tempfile.TemporaryDirectory(prefix="build-", dir=path.parent) as scratch:
            built = Path(scratch) / path.name
            _run([*command, "-shared", f"-I{SOURCES}", str(main), "-o", str(built)])
            code = built.read_bytes()
            built.write_bytes(code + hashlib.sha256(code).digest())
            built.replace(path)
    return ctypes.CDLL(str(path))


def _is_whole(path: Path) -> bool:
    """Whether the file ends in its own checksum. Loading a cut-off library kills the process."""
    content = path.read_bytes() if path.exists() else b""
    return hashlib.sha256(content[:-32]).digest() == content[-32:]


def _cache_folder() -> Path:
    shared = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (never raises)
    return Path(os.environ.get("REGRAD_CACHE") or Path(shared) / "regrad").absolute()


def _run(command: list[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise BuildError(f"{command[0]} failed: {done.stderr.strip()[-1000:]}\n{_INSTALL}")
    return done.stdout
