"""Which commit the running code comes from."""

import subprocess
from pathlib import Path


def git_state(package: Path) -> tuple[str | None, bool | None]:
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
