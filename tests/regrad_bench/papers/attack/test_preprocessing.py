"""Tiny models of each family, against what their own processor makes of an image file."""

import pytest
import torch
from PIL import Image
from torchvision.transforms.v2.functional import pil_to_tensor

from regrad_bench.errors import UserError
from regrad_bench.execution.cell import run_cell
from regrad_bench.measure.trainings import Trainings
from regrad_bench.papers.attack.pretrained import load_pretrained

hf = pytest.importorskip("transformers")

SIDE = {"height": 32, "width": 32}
CROPPED = {"size": {"shortest_edge": 36}, "crop_size": SIDE}


def mobilevit(**labels):
    sizes = {"hidden_sizes": [8] * 3, "neck_hidden_sizes": [8] * 7, "image_size": 32}
    return hf.MobileViTConfig(**sizes, **labels), hf.MobileViTImageProcessor(**CROPPED)


def efficientnet(**labels):
    sizes = {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128}
    processor = hf.EfficientNetImageProcessor(size=SIDE, rescale_offset=True, include_top=True)
    return hf.EfficientNetConfig(image_size=32, **sizes, **labels), processor


def mobilenet(**labels):
    config = hf.MobileNetV1Config(image_size=32, depth_multiplier=0.05, **labels)
    return config, hf.MobileNetV1ImageProcessor(**CROPPED)


def timm_model(name, **labels):
    import timm

    settings = timm.get_pretrained_cfg(name).to_dict()
    return hf.TimmWrapperConfig(architecture=name, pretrained_cfg=settings, **labels), None


FAMILIES = {
    "mobilevit": mobilevit,
    "efficientnet": efficientnet,
    "mobilenet": mobilenet,
    "resnet": lambda **labels: (
        hf.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], **labels),
        hf.ConvNextImageProcessor(size={"shortest_edge": 32}),
    ),
    "timm_vit": lambda **labels: timm_model("test_vit", **labels),
}


def save(folder, config, processor):
    torch.manual_seed(0)
    hf.AutoModelForImageClassification.from_config(config).save_pretrained(folder)
    if processor:
        processor.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def picture():
    noise = torch.randint(40, 216, (4, 4, 3), generator=torch.Generator().manual_seed(0))
    return Image.fromarray(noise.byte().numpy()).resize((48, 48))


def network_input(model, images):
    seen = []
    model.network.register_forward_pre_hook(
        lambda _, __, keywords: seen.append(keywords["pixel_values"]), with_kwargs=True
    )
    model(images)
    return seen[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_network_gets_what_its_processor_makes_of_the_file(tmp_path, picture, family):
    folder = save(tmp_path, *FAMILIES[family](num_labels=5))
    wanted = hf.AutoImageProcessor.from_pretrained(folder)(picture, return_tensors="pt")
    images = (pil_to_tensor(picture)[None] / 255).requires_grad_()
    got = network_input(load_pretrained(folder, "cpu", "float32"), images)
    two_levels = 2 / 176 * float(wanted.pixel_values.max() - wanted.pixel_values.min())
    torch.testing.assert_close(got, wanted.pixel_values, rtol=0, atol=two_levels)
    assert torch.autograd.grad(got.sum(), images)[0].abs().sum() > 0


def test_a_timm_network_without_a_fixed_size_takes_the_attacks(tmp_path):
    config, _ = timm_model("test_resnet", num_labels=5)
    mean, std = (torch.tensor(config.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    model, images = (
        load_pretrained(save(tmp_path, config, None), "cpu", "float32"),
        torch.rand(2, 3, 40, 40),
    )
    torch.testing.assert_close(network_input(model, images), (images - mean) / std)


@pytest.mark.parametrize(
    ("names", "first"),
    [((), 1), (("background",), 1), (("unused", "tench, Tinca tinca"), 1), (("ant", "bee"), 0)],
)
def test_a_background_class_before_imagenets_is_not_counted(tmp_path, names, first):
    labels = {number: f"LABEL_{number}" for number in range(1001)} | dict(enumerate(names))
    model = load_pretrained(save(tmp_path, *mobilenet(id2label=labels)), "cpu", "float32")
    model.network.classifier.weight.zero_()
    model.network.classifier.bias.copy_(torch.arange(1001))
    assert model(torch.rand(1, 3, 32, 32))[0].tolist() == list(range(first, 1001))
    assert model.num_classes == 1001 - first


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(torch.Tensor.detach, "no gradient"), (lambda x: x.flip(1), "otherwise than an image file")],
)
def test_a_processor_that_cannot_serve_on_tensors_is_refused(tmp_path, monkeypatch, fault, cause):
    folder = save(tmp_path, *mobilenet())
    processor = type(hf.AutoImageProcessor.from_pretrained(folder, use_fast=True))
    call = processor.__call__

    def faulty(self, images, **options):
        return call(self, fault(images) if torch.is_tensor(images) else images, **options)

    monkeypatch.setattr(processor, "__call__", faulty)
    with pytest.raises(UserError, match=f"{processor.__name__}: .*{cause}"):
        load_pretrained(folder, "cpu", "float32")


@pytest.fixture
def job(make_jobs, targeted, pretrained):
    def make(model, **more):
        models = {"model": model, "victims": [str(pretrained["vit"])]}
        settings = {"size": 40, "iterations": 1, "layers": "linear", "method": "auto", **more}
        return make_jobs(data=str(targeted), measure="transfer", **models, **settings)[0]

    return make


@pytest.mark.parametrize(("family", "dtype"), [("mobilevit", "float32"), ("timm_vit", "bfloat16")])
def test_a_rule_is_checked_and_attacks_through_the_processor(
    tmp_path, job, environment, family, dtype
):
    folder = save(tmp_path, *FAMILIES[family](num_labels=5))
    attack = job(folder, rule="pruned_weights:ratio=0.7,p=0.5", dtype=dtype)
    record = run_cell(attack, None, Trainings(), environment)
    assert (record.status, record.reason, len(record.transfer)) == ("ok", "", 4)


def test_models_with_other_classes_are_not_mixed(tmp_path, job):
    with pytest.raises(UserError, match=r"tiny-vit has 5 classes and .* has 21"):
        job(save(tmp_path, *mobilenet(num_labels=21)), rule="dense").workload()
