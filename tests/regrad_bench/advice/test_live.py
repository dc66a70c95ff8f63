"""`regrad_bench.advise` on a live model. Times are made up, and the rest is measured."""

import copy
import gc
import random
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

import regrad
import regrad_bench
from regrad_bench.advice import candidates
from regrad_bench.errors import UserError
from regrad_bench.measure import stages
from regrad_bench.records import Speed, Speedup, StepTimes

BOTH = 'Int8(passes="both")'


@pytest.fixture
def fastest(monkeypatch):
    """Makes the candidate whose rule holds all these words the only one that is faster."""
    words = []

    def measure_speed(workload, attach):
        rule = str(workload.cell.rule)
        ratio, times = 2 if words and all(x in rule for x in words) else 1, StepTimes(1, 1, 1)
        return Speed(Speedup(ratio, 0, 9), Speedup(ratio, 0, 9), times, times, 2)

    monkeypatch.setattr(stages, "measure_speed", measure_speed)
    monkeypatch.setattr(candidates, "why_no_bfloat16", lambda *_: "")
    return words.extend


def cnn():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.Tanh(), nn.Dropout(), nn.Conv2d(32, 32, 3)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(128, 40))


def examples():
    return {"x": torch.randn(16, 3, 6, 6), "y": torch.randint(40, (16,))}


def loss(model, batch):
    return cross_entropy(model(batch["x"]), batch["y"])


def test_everything_of_the_callers_is_left_alone(few_pairs):
    model, batch, temperature = cnn(), examples(), nn.Parameter(torch.tensor(2.0))

    def careless(model, batch):
        x = batch.pop("x").mul_(random.random() + np.random.rand())
        return cross_entropy(model(x) / temperature, batch["y"])

    careless(model, copy.deepcopy(batch)).backward()
    handle = regrad.apply(model, regrad.StraightThrough(torch.sign), "4")

    def state():
        tensors = [*model.state_dict().values(), *batch.values(), torch.get_rng_state()]
        tensors += [each.grad for each in (*model.parameters(), temperature)]
        modes = [module.training for module in model.modules()]
        drawn = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
        return [(each.tolist(), each.stride()) for each in tensors], modes, drawn, handle.methods

    before = state()
    with torch.no_grad():
        table = regrad_bench.advise(model, batch, careless).table.set_index("rule")
    assert state() == before
    assert table.gradient_error["dense:channels_last=True"] < 1e-6
    assert table.recommended.sum() == 1


@pytest.mark.parametrize(
    ("words", "name"),
    [
        (["both", "autocast"], f"{BOTH} + bfloat16 + channels_last"),
        (["checkpoint"], "checkpointing + channels_last"),
        (["compress"], "CompressSaved(bits=4) + channels_last"),
    ],
)
def test_the_pasted_lines_give_the_step_that_was_measured(fastest, words, name):
    fastest(words)
    model, batch = cnn().eval(), examples()
    advice = regrad_bench.advise(model, batch, loss)
    assert (advice.recommended, model.training) == (name, False)
    assert advice.code in str(advice)

    names = {"torch": torch, "regrad": regrad, "regrad_bench": regrad_bench}
    exec(advice.code, names | {"model": model, "batch": batch, "loss": loss})
    model.zero_grad()
    with torch.autocast("cpu", enabled="autocast" in words):
        peak = peak_of(model, batch)
    (measured,) = advice.table.peak_bytes[advice.table.recommended]
    assert model.training
    assert peak == pytest.approx(measured, rel=0.1)


def peak_of(model, batch):
    loss(model, batch).backward()
    model.zero_grad()
    torch.clear_autocast_cache()
    with torch.profiler.profile(profile_memory=True) as profiler:
        loss(model, batch).backward()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda each: each.start_ns())
    return np.cumsum([each.nbytes() for each in events if each.name() == "[memory]"]).max()


def test_the_rules_leave_the_output_layer_dense(fastest):
    fastest(["both"])
    advice = regrad_bench.advise(model := cnn(), examples(), loss)
    assert advice.rules == [(regrad.Int8(passes="both"), ["4"])]
    assert 'if name not in ["6"]' in advice.code
    assert list(regrad.apply(model, advice.rules).methods) == ["4"]


def test_a_candidate_that_runs_out_of_memory_is_a_row(fastest):
    def hungry(model, batch):
        if torch.is_autocast_enabled("cpu"):
            torch.empty(2**60, dtype=torch.uint8)
        return model(batch).square().mean()

    fastest(["autocast"])
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    advice = regrad_bench.advise(model, torch.randn(4, 8), hungry)
    reasons = advice.table.set_index("candidate").reason
    assert "memory" in reasons["bfloat16"]
    assert "2D convolutions" in reasons["channels_last"]
    assert advice.recommended == "dense"


def mlp():
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 4))


def mean_square(model, x):
    return model(x).square().mean()


def test_no_copy_outlives_a_step_that_ran_out_of_memory(fastest):
    failed = []

    def hungry(model, x):
        if "forward" in vars(model):  # as under the last candidate, CompressSaved
            failed.append(weakref.ref(model))
            error = torch.OutOfMemoryError()
            raise error  # this frame and the error now hold each other
        return mean_square(model, x)

    gc.disable()
    try:
        table = regrad_bench.advise(mlp(), torch.randn(8, 64), hungry).table
        assert not any(each() for each in failed)
    finally:
        gc.enable()
    assert "OutOfMemoryError" in table.reason.iloc[-1]


def test_adapters_in_a_pretrained_model_are_measured_in_training_mode(fastest):
    fastest(["both"])
    pretrained, modes = mlp().eval().requires_grad_(False), set()
    pretrained[0] = nn.Sequential(pretrained[0], nn.Linear(64, 64))  # as peft does it

    def watched(model, x):
        modes.update(module.training for module in model.modules())
        return mean_square(model, x)

    advice = regrad_bench.advise(nn.Sequential(pretrained), torch.randn(32, 64), watched)
    assert (modes, pretrained.training) == ({True}, False)
    assert advice.code.startswith("model.train()")


@pytest.mark.parametrize("frozen", [False, True])
def test_a_backbone_stays_in_eval_mode_with_a_warning_if_it_is_trained(fastest, frozen):
    model, modes = nn.Sequential(mlp().eval().requires_grad_(not frozen), nn.Linear(4, 4)), set()
    model[0][2].train()  # as when only the last stage is tuned
    model[0].register_forward_hook(lambda module, *_: modes.add(module.training))
    with warnings.catch_warnings(record=True, action="always") as caught:
        regrad_bench.advise(model, torch.randn(8, 64), mean_square)
    assert modes == {False}
    assert [x.filename for x in caught if "eval mode" in str(x.message)] == [__file__] * (
        not frozen
    )


def with_sparse_embedding():
    model = nn.Sequential(nn.Embedding(9, 64, sparse=True), mlp())
    return model, torch.arange(8), mean_square


def with_sparse_buffer():
    (model := mlp()).register_buffer("edges", torch.eye(8).to_sparse())
    return model, torch.randn(8, 64), lambda model, x: mean_square(model, model.edges @ x)


def with_reentrant_checkpoint():
    """As LoRA has it: all that is trained is inside."""

    def loss(model, x):
        hidden = checkpoint(model[0], x.requires_grad_(), use_reentrant=True)
        return mean_square(model[2], hidden)

    (model := mlp())[2].requires_grad_(False)
    return model, torch.randn(8, 64), loss


@pytest.mark.parametrize(
    "arguments", [with_sparse_embedding, with_sparse_buffer, with_reentrant_checkpoint]
)
def test_an_unusual_model_gets_advice(few_pairs, arguments):
    errors = regrad_bench.advise(*arguments()).table.set_index("candidate").gradient_error
    assert 0 < errors["Sample(variance=0.1)"] < errors["TopK(keep=0.05)"]


def test_a_reason_that_several_rows_share_stands_once_and_names_no_flag(fastest):
    shown = str(regrad_bench.advise(nn.Linear(8, 8), torch.randn(4, 8), mean_square))
    assert " ".join(shown.split()).count("the output layer") == 1
    assert "--layers" not in shown


def test_a_model_that_cannot_be_copied_is_refused():
    model = cnn()
    model.features = [model[0].weight * 2]
    with pytest.raises(UserError, match="copying the model fails"):
        regrad_bench.advise(model, examples(), loss)


def test_a_loss_that_runs_the_original_is_refused_before_it_changes_it():
    model = cnn()
    with pytest.raises(UserError, match="uses the original model"):
        regrad_bench.advise(model, examples(), lambda _, batch: loss(model, batch))
    assert (model[1].num_batches_tracked, model[0].weight.grad) == (0, None)
    assert not model[1].running_mean.any()


def test_a_loss_that_does_not_repeat_itself_is_refused(fastest):
    own = torch.Generator()
    with pytest.raises(UserError, match="Two dense steps give different gradients"):
        regrad_bench.advise(
            nn.Linear(8, 8), None, lambda m, _: m(torch.randn(4, 8, generator=own)).square().sum()
        )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": cnn}, "must be a torch.nn.Module"),
        ({"model": nn.DataParallel(cnn())}, "not the DataParallel"),
        ({"model": nn.LazyLinear(4)}, "lazy layers"),
        ({"model": cnn().requires_grad_(False)}, "No parameter"),
        ({"model": cnn().to("meta")}, "one real device"),
        ({"batch": torch.utils.data.DataLoader([1])}, "one batch"),
        ({"loss": nn.CrossEntropyLoss()}, r"function of \(model, batch\)"),
        ({"loss": lambda model, batch: model(batch["x"])}, r"shape \(16, 40\), not a scalar"),
        ({"loss": lambda *args: loss(*args).detach()}, "gives no gradient"),
        ({"memory": "2GB"}, "number of bytes"),
        ({"memory": float("nan")}, "number of bytes"),
        ({"optimizer": "AdamW"}, "Did you mean 'adamw'"),
    ],
)
def test_a_mistake_is_named(changes, message):
    with pytest.raises(UserError, match=message):
        regrad_bench.advise(**{"model": cnn(), "batch": examples(), "loss": loss} | changes)
