import shutil
from itertools import islice
from unittest.mock import Mock

import pytest
import torch
from PIL import Image
from torch import nn

from regrad_bench.errors import UserError
from regrad_bench.execution.cell import run_cell
from regrad_bench.measure.trainings import Trainings
from regrad_bench.papers.attack import steps, task
from regrad_bench.papers.attack.images import find_targeted_images
from regrad_bench.papers.attack.pretrained import load_pretrained


def test_the_attack_climbs_the_target_logit_within_its_budget():
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))
    model[2].weight.data = torch.tensor([[1.0, -1, 1], [-1, 1, -1]])
    clean = torch.tensor([100, 5, 250], dtype=torch.uint8).view(1, 3, 1, 1).expand(2, 3, 20, 20)
    attack = steps.attack_steps(model, clean, torch.tensor([0, 1]), torch.Generator())
    first, *_, last = islice(attack, 12)
    assert first.flatten(2).unique(dim=2).squeeze().tolist() == [[102, 3, 252], [98, 7, 248]]
    assert last.flatten(2).unique(dim=2).squeeze().tolist() == [[116, 0, 255], [84, 21, 234]]


def test_seven_in_ten_inputs_are_enlarged_and_padded():
    generator, ones = torch.Generator().manual_seed(0), torch.ones(1, 1, 299, 299)
    seen = [steps._resize_and_pad(ones, generator) for _ in range(400)]
    padded = [image for image in seen if image is not ones]
    assert len(padded) / 400 == pytest.approx(0.7, abs=0.07)
    assert {image.shape[2:] for image in padded} == {(330, 330)}
    assert {int(image.sum()) for image in padded} == {side**2 for side in range(299, 330)}


def test_a_pretrained_model_normalises_as_its_folder_says(pretrained):
    import transformers

    images = torch.rand(2, 3, 32, 32)
    network = transformers.ViTForImageClassification.from_pretrained(pretrained["vit"])
    wanted = network((images - torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1)) * 2).logits
    torch.testing.assert_close(
        load_pretrained(str(pretrained["vit"]), "cpu", "float32")(images), wanted
    )


def test_pickled_weights_are_never_read(pretrained, tmp_path, monkeypatch):
    folder = shutil.copytree(pretrained["vit"], tmp_path / "vit")
    (folder / "model.safetensors").unlink()
    torch.save({}, folder / "pytorch_model.bin")
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("unpickled"))
    with pytest.raises(UserError, match=r"safetensors.*hf download"):
        load_pretrained(str(folder), "cpu", "float32")


@pytest.mark.parametrize(
    ("encoding", "newline", "comma"),
    [
        ("utf-8", "\n", ", "),
        ("utf-8-sig", "\r", ","),
        ("utf-16", "\r\n", "\t"),
        ("cp1252", "\r\n", ";"),
        ("mac_roman", "\r", ";"),
        ("utf-16-le", "\n", ","),
    ],
)
def test_the_table_reads_the_same_however_it_was_saved(
    targeted, tmp_path, encoding, newline, comma
):
    folder = shutil.copytree(targeted, tmp_path / "copy")
    text = (folder / "images.csv").read_text("utf-8") + ",,,,\n\n"
    text = text.replace("TrueLabel", "truelabel").replace(",3,4,", ",3.0,4,")
    text = text.replace("é, ", "é ").replace(",", comma)
    (folder / "images.csv").write_text(text, encoding, newline=newline)
    found = find_targeted_images(str(folder), None)
    assert [file.stem for file in found.files] == ["0012", "1e10", "ab", "cd"]
    assert (found.labels.tolist(), found.targets.tolist()) == ([0, 1, 2, 3], [1, 2, 3, 4])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (",1,2,", ",0,2,", "line 2: TrueLabel counts classes from 1"),
        (",1,2,", ",1.000,2,", "plain digits, and has '1.000'"),
        ("ImageId", "My images\nImageId", "first line .* reads 'My images'"),
        (",1,2,", ",1,,", "TargetClass counts"),
        ("ab,", "gone,", r"gone\.png.*Targeted-Transfer"),
        ("TargetClass", "Target", "TargetClass"),
        ("ab,,", "ab,x?size=1,2,", "line 4 has 6 cells for 5 columns"),
        (',2,3,"Café, Inc."', ',2,3,"Café', "cannot be read as a table"),
        ('cd,,4,5,"Café, Inc."', "", "lists 3 images"),
    ],
)
def test_a_bad_table_is_refused_with_the_cause(targeted, tmp_path, old, new, message):
    table = shutil.copytree(targeted, tmp_path / "copy") / "images.csv"
    table.write_text(table.read_text("utf-8").replace(old, new), "utf-8")
    with pytest.raises(UserError, match=message):
        find_targeted_images(str(table.parent), 4)


def test_a_16_bit_image_is_scaled_as_in_a_folder_of_images(targeted, tmp_path):
    folder = shutil.copytree(targeted, tmp_path / "copy")
    Image.new("I;16", (4, 4), 100 << 8).save(folder / "images" / "0012.png")
    assert find_targeted_images(str(folder), 1).read(4).unique().tolist() == [100]


@pytest.fixture
def attack(make_jobs, targeted, pretrained, environment):
    def run(rule):
        models = {"model": str(pretrained["resnet18"]), "victims": [str(pretrained["vit"])]}
        settings = {"size": 32, "iterations": 21, "batch": 3, "layers": "conv", "method": "auto"}
        (job,) = make_jobs(data=str(targeted), rule=rule, measure="transfer", **models, **settings)
        return run_cell(job, None, Trainings(), environment)

    return run


def test_clean_images_are_judged_by_each_models_own_logits(
    attack, targeted, pretrained, monkeypatch
):
    monkeypatch.setattr(task, "load_pretrained", load := Mock(wraps=load_pretrained))
    record, images = attack("dense"), find_targeted_images(str(targeted), None)
    assert load.call_count == 2  # each model once
    assert [(each.model, each.iteration) for each in record.transfer] == [
        (model, at) for model in ("tiny-resnet18", "tiny-vit") for at in (0, 20, 21)
    ]
    logits = load_pretrained(str(pretrained["vit"]), "cpu", "float32")(images.read(32) / 255)
    orders = logits.argsort(descending=True).tolist()
    ranks = [order.index(number + 1) + 1 for number, order in enumerate(orders)]
    assert list(record.transfer[3].target_ranks) == ranks


def test_the_rule_reaches_the_attack_and_leaves_its_resizing_alone(attack, monkeypatch):
    images = []
    judge = task.judge_images
    monkeypatch.setattr(
        task, "judge_images", lambda *args: images.append(args[1][21]) or judge(*args)
    )
    for rule in ("dense", "pruned_weights:ratio=0.7,p=0", "pruned_weights:ratio=0.7,p=0.5"):
        assert attack(rule).status == "ok"
    dense, nothing_dropped, pruned = (each.float() for each in images)
    assert (nothing_dropped - dense).abs().mean() < 0.1 < 1 < (pruned - dense).abs().mean()
