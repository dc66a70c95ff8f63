import gc
import os
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from unittest.mock import patch

import pytest
import torch

with suppress(ImportError):  # `make test-gpu` runs with whatever is installed
    from hypothesis import settings

    settings.register_profile("quick", derandomize=True, deadline=None, database=None)
    settings.load_profile("quick")

if not torch.cuda.is_available():
    # Triton reads the variable as it is first imported, which torch.compile may do in any test.
    with patch.dict(os.environ, TRITON_INTERPRET="1"), suppress(ImportError):
        import_module("triton")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def threads_restored():
    """Threads that one test leaves behind would wait on each other in every later one."""
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def older_objects_frozen():
    """Each measure of memory collects, and going through torch and all the tests takes 0.4 s."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="module")
def triton_device():
    """Where the Triton kernels run: on a GPU if there is one, else in Triton's interpreter."""
    pytest.importorskip("triton")
    with pytest.MonkeyPatch.context() as patches:
        if not torch.cuda.is_available():
            patches.setenv("TRITON_INTERPRET", "1")
            # Half of the interpreter's time goes into overflow checks that it then throws away.
            builder = import_module("triton.runtime.interpreter").interpreter_builder
            patches.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
        patches.setattr(torch.backends.cudnn, "allow_tf32", False)
        yield torch.device("cuda" if torch.cuda.is_available() else "cpu")
