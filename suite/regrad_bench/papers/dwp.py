"""Diversified weight pruning: does a pruned surrogate make targeted attacks transfer?"""

from regrad_bench.config.settings import Block
from regrad_bench.papers.attack.settings import AttackBlock
from regrad_bench.papers.criteria import Setting, transfers_better
from regrad_bench.papers.paper import Claim, Inputs, Paper, Scale

READINGS = {
    "the backward pass": "pruned_weights:ratio=0.7,p=0.5",
    "both passes": "pruned_weights:ratio=0.7,p=0.5,passes=both",
}
SMALLEST_GAIN = 6.6  # of the paper's three scenarios


def blocks(scale: Scale, inputs: Inputs) -> list[Block]:
    images, iterations, size = {
        "quick": (2, 2, 64),
        "standard": (100, 100, 224),
        "full": (1000, 300, 299),
    }[scale]
    block = AttackBlock(
        model=(str(inputs["resnet18"]),),
        victims=(str(inputs["resnet50"]), str(inputs["vit"])),
        data=(inputs["nips17"],),
        size=(size,),
        rule=("dense", *READINGS.values()),
        layers=("conv", "linear"),
        batch=(20,),
        images=(images,),
        iterations=(iterations,),
        seeds=(3 if scale == "full" else 1,),
        measure=("transfer",),
    )
    return [block]


PAPER = Paper(
    name="dwp",
    source="Wang et al. 2022, arXiv 2208.08677",
    blocks=blocks,
    data={"nips17": None},
    weights={
        "resnet18": "timm/resnet18.a1_in1k",
        "resnet50": "timm/resnet50.a1_in1k",
        "vit": "google/vit-base-patch16-224",
    },
    claims=tuple(
        Claim(
            f"pruning {passes} raises targeted transfer to {victim}",
            "up to 6.6–10.1 points more",
            transfers_better(Setting(rule), Setting("dense"), number, SMALLEST_GAIN),
        )
        for passes, rule in READINGS.items()
        for number, victim in enumerate(("ResNet-50", "a ViT"))
    ),
    scaled_down=(
        "The first 100 of the 1,000 images are attacked, at 224 px, not 299.",
        "The attack takes 100 iterations, not 300, with one seed.",
    ),
    changes=(
        "One ResNet-18 is attacked. It and the ResNet-50 have timm's `a1` weights.",
        "We could not confirm the paper's prunable fraction and probability: 0.7 and 0.5 are ours.",
        "The attack is that of github.com/ZhengyuZhao/Targeted-Transfer: ε = 16/255, steps of "
        "2/255, the logit loss, momentum, a 5×5 smoothing kernel, and resizing with padding.",
    ),
)
