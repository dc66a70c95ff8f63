import pytest
import torch

from regrad_bench.measure.denormals import denormals_flushed


def surviving():
    """The fraction of denormals that outlast a product, which is split among all threads."""
    denormals = torch.ones(2**18, dtype=torch.int32).view(torch.float32)
    return ((denormals * 2).view(torch.int32) != 0).float().mean().item()


@pytest.mark.parametrize(("before", "during"), [(1, 1), (4, 4), (2, 4), (4, 2)])
def test_every_thread_flushes_in_the_block_and_none_after_it(before, during):
    torch.set_num_threads(before)
    assert surviving() == 1
    with denormals_flushed():
        torch.set_num_threads(during)
        assert surviving() == 0
    torch.set_num_threads(4)
    assert surviving() == 1
