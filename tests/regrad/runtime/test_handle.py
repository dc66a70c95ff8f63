import copy
import subprocess
import sys

import pytest
import torch
from torch import nn

import regrad
from regrad import PrunedWeights, TopK


def rows_touched(layer):
    layer.zero_grad()
    layer(torch.ones(1, 4)).backward(torch.arange(1.0, 7)[None])
    return int(layer.weight.grad.any(1).sum())


def test_swap_pause_resume_and_remove():
    layer = nn.Linear(4, 6)
    before = dict(vars(layer))
    handle = regrad.apply(layer, TopK(k=1))
    assert rows_touched(layer) == 1
    handle.pause()
    handle.rule = TopK(k=3)
    assert handle.paused
    assert rows_touched(layer) == 6
    handle.resume()
    assert rows_touched(layer) == 3
    handle.remove()
    handle.remove()
    assert rows_touched(layer) == 6
    assert vars(layer) == before
    with pytest.raises(RuntimeError, match="removed"):
        handle.resume()


def test_a_refusal_on_one_layer_changes_none():
    model = nn.Sequential(nn.Conv2d(2, 2, 1), nn.ConvTranspose2d(2, 2, 1))
    with pytest.raises(regrad.Unsupported, match="layer '1': the kernel takes Linear and Conv2d"):
        regrad.apply(model, TopK(k=1), method="fused_cpu")
    assert "forward" not in vars(model[0])


def test_a_refused_swap_keeps_the_old_rule():
    layer = nn.Linear(4, 6)
    handle = regrad.apply(layer, TopK(k=2), method="fused_cpu")
    with pytest.raises(regrad.Unsupported):
        handle.rule = PrunedWeights(0.5)
    assert handle.rule == TopK(k=2)
    assert rows_touched(layer) == 2


def test_rules_that_do_not_compose_are_refused():
    layer = nn.Linear(4, 6)
    regrad.apply(layer, TopK(k=2), method="fused_cpu")
    with pytest.raises(regrad.Unsupported, match="same kind"):
        regrad.apply(layer, TopK(k=1))
    with pytest.raises(regrad.Unsupported, match="fused_cpu and saved_tensors"):
        regrad.apply(layer, PrunedWeights(0.5), method="saved_tensors")
    assert rows_touched(layer) == 2


def test_the_handle_prints_each_method_and_can_repeat_the_choices():
    model = nn.Sequential(nn.Conv2d(32, 2, 1), nn.ConvTranspose2d(32, 2, 1))
    with regrad.apply(model, TopK(keep=0.1)) as handle:
        lines = str(handle).splitlines()
    assert lines[2].split()[:2] == ["0", "fused_cpu"]
    assert "not ConvTranspose2d" in lines[3]
    with regrad.apply(model, TopK(keep=0.9), method=handle.methods) as again:
        assert again.methods == {"0": "fused_cpu", "1": "fused_select"}


@pytest.mark.parametrize(
    ("rule", "method", "message"),
    [
        (TopK(k=1), "hook", "Did you mean 'hooks'"),
        (TopK(k=1), {"fc": "hooks"}, "not a chosen layer"),
        (TopK, "auto", "must be a rule"),
    ],
)
def test_bad_arguments(rule, method, message):
    with pytest.raises((ValueError, TypeError), match=message):
        regrad.apply(nn.Linear(1, 1), rule, method=method)


def test_a_handle_copied_with_its_model_holds_nothing():
    layer = nn.Linear(4, 6)
    layer.handle = regrad.apply(layer, TopK(k=1))
    twin = copy.deepcopy(layer)
    twin.handle.remove()
    assert (rows_touched(layer), rows_touched(twin)) == (1, 6)


def test_a_rule_that_changes_nothing_warns():
    with pytest.warns(RuntimeWarning, match="keeps everything on a Linear"):
        regrad.apply(nn.Linear(4, 6), TopK(k=1, scope="map"))


def test_the_library_imports_nothing_but_torch():
    code = (
        "import sys, torch; before = set(sys.modules); import regrad;"
        "new = {name.split('.')[0] for name in set(sys.modules) - before};"
        "print(*new - sys.stdlib_module_names)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["regrad"]


def test_a_schedule_sets_the_rule_of_each_step():
    layer = nn.Linear(4, 8)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)

    def units_reached():
        optimizer.zero_grad()
        layer(torch.ones(1, 4)).backward(torch.arange(1.0, 9).view(1, 8))
        optimizer.step()
        return int(layer.bias.grad.count_nonzero())

    with regrad.apply(layer, TopK(k=7)) as handle:
        handle.schedule(optimizer, lambda step: TopK(k=step) if step % 3 else None)
        assert [units_reached() for _ in range(5)] == [8, 1, 2, 8, 4]
        handle.schedule(optimizer, lambda step: TopK(k=step), start=2)
        with pytest.raises(TypeError, match="must be a rule"):
            handle.schedule(optimizer, lambda step: 0.5)
        assert [units_reached() for _ in range(2)] == [2, 3]
    assert units_reached() == 8
    assert not optimizer._optimizer_step_post_hooks
