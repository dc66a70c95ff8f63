"""Removing the filters of smallest L1 norm, and retraining."""

from regrad_bench.config.settings import Block
from regrad_bench.papers.criteria import Setting, beats, matches
from regrad_bench.papers.paper import Claim, Inputs, Paper, Scale

UNPRUNED = "prune:ratio=0"  # trains as long as the pruned ones do
L1, RANDOM = "prune:ratio=0.5", "prune:ratio=0.5,criterion=random"
SCRATCH = "prune:ratio=0.5,reinit=true"
# The first convolution and those of the last stages, as in the paper.
SMALL_LAYERS = ("conv1", "conv5", "conv6")
VGG16_LAYERS = tuple(f"features.{index}" for index in (0, 24, 27, 30, 34, 37, 40))


def blocks(scale: Scale, inputs: Inputs) -> list[Block]:
    full = scale == "full"
    epochs, retrain = {"quick": (1, 1), "standard": (4, 2), "full": (160, 40)}[scale]
    rules = [f"{rule},retrain={retrain}" for rule in (UNPRUNED, L1, RANDOM)]
    block = Block(
        model=("vgg16_bn" if full else "small_cnn",),
        data=(inputs["cifar10"],),
        size=({"quick": 8, "standard": 16, "full": 32}[scale],),
        rule=(*rules, f"{SCRATCH},retrain={epochs + retrain}"),
        layers=VGG16_LAYERS if full else SMALL_LAYERS,
        batch=(128,),
        epochs=(epochs,),
        lr=(0.1,),
        seeds=(1 if scale == "quick" else 3,),
        augment=(full,),
        measure=("accuracy",),
    )
    return [block]


PAPER = Paper(
    name="filter-pruning",
    source="Li et al. 2017, arXiv 1608.08710",
    blocks=blocks,
    data={"cifar10": "cifar10"},
    claims=(
        Claim(
            "a third fewer FLOPs cost no accuracy on CIFAR-10, after retraining",
            "93.40% against 93.25%",
            matches(Setting(L1), Setting(UNPRUNED), 0.5),
        ),
        Claim(
            "on CIFAR-10, that beats the same small network trained from scratch",
            "93.40% against 93.12%",
            beats(Setting(L1), Setting(SCRATCH)),
        ),
        Claim(
            "on CIFAR-10, the smallest filters are a better choice than random ones",
            "no figure",
            beats(Setting(L1), Setting(RANDOM)),
        ),
    ),
    scaled_down=(
        "The network is `small_cnn` at 16 px, not VGG-16 with batch norm at 32 px.",
        "It trains 4 epochs and retrains 2, without augmentation; `--full` takes 160 and 40, with.",
    ),
    changes=(
        "Training and retraining are each one cycle of the learning rate, up to 0.1.",
        "The unpruned network and the one from scratch get as many epochs as training and "
        "retraining together, so that more training does not pass for a gain of pruning.",
        "VGG-16 has the suite's head of one Linear layer.",
    ),
)
