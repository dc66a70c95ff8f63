"""Each kind of rule in Lightning and in Hugging Face's Trainer, against a plain loop."""

import copy
import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import regrad
from loop_cases import to_eighths
from regrad import CompressSaved, Mask, PrunedWeights, Sample, Stop, StraightThrough, TopK
from sweeps import sweep

pytestmark = pytest.mark.filterwarnings("ignore")

RULES = {
    "topk": TopK(keep=0.25),
    "sample": Sample(0.5),
    "pruned": PrunedWeights(0.5),
    "mask": Mask(torch.tensor(0.0), "bias_grad"),
    "transform": regrad.Transform(lambda grad, ctx: grad.clamp(-1e-3, 1e-3)),
    "straight through": StraightThrough(to_eighths),
    "stop": Stop("input"),
    "compress": CompressSaved(keep=0.5),
}


def plain_loop(model, loss, batches):
    """Each step seeds itself, since a trainer draws random numbers of its own."""
    optimizer = torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.1)
    for batch in batches:
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()
    return model.state_dict()


def assert_trained_by_the_rule(found, ruled, dense):
    torch.testing.assert_close(found, ruled, rtol=1e-5, atol=1e-6)
    assert not all(torch.allclose(found[name], dense[name], atol=1e-5) for name in found)


@pytest.mark.parametrize("rule", RULES)
def test_lightning(rule, tmp_path):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.encoder = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True)
            self.head = nn.Linear(8, 8)

        def training_step(self, batch):
            torch.manual_seed(1)
            return F.linear(self.encoder(batch), self.head.weight, self.head.bias).sin().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1, weight_decay=0.1)

    module, batches = Module(), list(torch.randn(3, 4, 5, 8))
    twin, dense = copy.deepcopy(module), copy.deepcopy(module)
    for each in module, twin:
        regrad.apply(each, RULES[rule])
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, default_root_dir=tmp_path, **quiet)
    trainer.fit(module, torch.utils.data.DataLoader(batches, batch_size=None))
    wanted = (plain_loop(each, Module.training_step, batches) for each in (twin, dense))
    assert_trained_by_the_rule(module.state_dict(), *wanted)


def gpt2():
    from transformers import GPT2Config, GPT2ForSequenceClassification

    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "n_embd": 8, "n_layer": 1, "n_head": 2, "initializer_range": 0.3}
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    model = GPT2ForSequenceClassification(GPT2Config(pad_token_id=0, **sizes, **dropouts))
    model.transformer.register_forward_pre_hook(lambda *_: torch.manual_seed(1) and None)
    return model


def with_lora(model):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(2)
    settings = {"r": 2, "bias": "all", "fan_in_fan_out": True, "init_lora_weights": False}
    return get_peft_model(model, LoraConfig(task_type="SEQ_CLS", **settings))


@pytest.mark.parametrize("order", ["peft first", "rule first"])
@pytest.mark.parametrize("rule", sweep(RULES, quick=["topk", "compress"]))
def test_the_trainer_of_transformers_with_peft_and_accelerate(rule, order, tmp_path):
    from transformers import Trainer, TrainingArguments

    def build():
        if order == "peft first":
            regrad.apply(model := with_lora(gpt2()), RULES[rule])
            return model
        regrad.apply(model := gpt2(), RULES[rule])
        return with_lora(model)

    batch = {"input_ids": torch.randint(1, 16, (1, 6)), "labels": torch.tensor([1])}
    rows = [{"input_ids": batch["input_ids"][0], "labels": 1, "unused": "text"}] * 3
    settings = TrainingArguments(
        tmp_path,
        per_device_train_batch_size=1,
        num_train_epochs=1,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        use_cpu=True,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
    )
    model = build()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.1)
    Trainer(model, settings, train_dataset=rows, optimizers=(optimizer, None)).train()
    wanted = (
        plain_loop(each, lambda model, batch: model(**batch).loss, [batch] * 3)
        for each in (build(), with_lora(gpt2()))
    )
    assert_trained_by_the_rule(model.state_dict(), *wanted)


def test_the_copy_of_the_head_that_peft_trains_has_the_rule():
    regrad.apply(model := gpt2(), Mask(torch.zeros(()), "weight_grad"), "score")
    with_lora(model)(torch.randint(1, 16, (2, 6))).logits.sum().backward()
    assert not model.score.modules_to_save["default"].weight.grad.any()


@pytest.mark.parametrize("order", ["hook first", "rule first"])
def test_a_hook_of_accelerate_comes_and_goes(order):
    from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module

    model, x = nn.Sequential(layer := nn.Linear(4, 4, bias=False)), torch.randn(2, 4)
    wanted = F.linear(x, layer.weight.sign())
    steps = [
        lambda: add_hook_to_module(layer, ModelHook()),
        lambda: regrad.apply(model, StraightThrough(torch.sign)),
    ]
    for step in steps if order == "hook first" else reversed(steps):
        step()
    assert torch.equal(model(x), wanted) and torch.equal(copy.deepcopy(model)(x), wanted)
    assert list(inspect.signature(layer.forward).parameters) == ["input"]
    remove_hook_from_module(layer)
    assert torch.equal(model(x), wanted)


@pytest.mark.parametrize("rule", [CompressSaved(), Mask(torch.ones(()), "grad_input")])
def test_the_mixed_precision_of_accelerate_wraps_and_unwraps_the_model(rule):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    model, x = nn.Sequential(nn.Linear(4, 4)), torch.randn(2, 4)
    wanted = model(x)
    regrad.apply(model, rule, "")
    AcceleratorState._reset_state(True)
    try:
        accelerator = Accelerator(cpu=True, mixed_precision="bf16")
        prepared = accelerator.prepare(model)
        torch.testing.assert_close(prepared(x), wanted, atol=0.05, rtol=0.05)
        assert torch.equal(accelerator.unwrap_model(prepared, keep_fp32_wrapper=False)(x), wanted)
    finally:
        AcceleratorState._reset_state(True)


def test_offloading_comes_after_the_rule():
    from accelerate import cpu_offload

    model, x = nn.Sequential(nn.Linear(4, 4, bias=False)), torch.randn(2, 4)
    late, wanted = cpu_offload(copy.deepcopy(model), "cpu"), F.linear(x, model[0].weight.sign())
    for each in model, late:
        regrad.apply(each, StraightThrough(torch.sign))
    assert torch.equal(cpu_offload(model, "cpu")(x), wanted)
    with pytest.raises(regrad.Unsupported, match="before the model is offloaded"):
        late(x)
