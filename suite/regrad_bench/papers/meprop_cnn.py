"""meProp on convolutions: on MNIST as published, and then on CIFAR-10."""

from dataclasses import replace

from regrad_bench.config.settings import Block
from regrad_bench.papers.criteria import Setting, matches
from regrad_bench.papers.paper import Claim, Inputs, Paper, Scale

RULES = {scope: f"topk:keep=0.05,scope={scope}" for scope in ("example", "map", "channel")}
MNIST_SIZE, CIFAR_SIZE = 28, 32


def blocks(scale: Scale, inputs: Inputs) -> list[Block]:
    mnist = Block(
        model=("lenet:width=32" if scale == "full" else "lenet",),
        data=(inputs["mnist"],),
        size=(MNIST_SIZE,),
        rule=("dense", *RULES.values()),
        layers=("conv",),
        batch=(50,),
        epochs=({"quick": 1, "standard": 3, "full": 20}[scale],),
        lr=(1e-3,),
        seeds=(1 if scale == "quick" else 3,),
        optimizer=("adam",),
        test_at=("best",),
        measure=("accuracy",),
    )
    return [mnist, replace(mnist, data=(inputs["cifar10"],), size=(CIFAR_SIZE,))]


def _claims(text: str, published: str, size: int, margin: float) -> list[Claim]:
    return [
        Claim(
            f"5% in scope `{scope}` {text}",
            published,
            matches(Setting(rule, size=size), Setting("dense", size=size), margin),
        )
        for scope, rule in RULES.items()
    ]


PAPER = Paper(
    name="meprop-cnn",
    source="Wei et al. 2017, arXiv 1709.05804",
    blocks=blocks,
    data={"mnist": "mnist", "cifar10": "cifar10"},
    claims=(
        *_claims("is as accurate as dense on MNIST", "matches dense", MNIST_SIZE, 0.2),
        *_claims("carries over to CIFAR-10", "not claimed", CIFAR_SIZE, 0.5),
    ),
    scaled_down=("The network has 16 and 32 filters, not 32 and 64, and trains 3 epochs, not 20.",),
    changes=(
        "The network and the recipe are ours at every scale: two 5×5 convolutions, and Adam as in "
        "meProp, at batch 50.",
        "We could not confirm which entries compete for the 5%, so every scope is tried.",
    ),
)
