"""Rounded and binary weights, with their true gradient and with the straight-through one."""

from regrad_bench.config.settings import Block
from regrad_bench.papers.criteria import Setting, matches, stays_under
from regrad_bench.papers.paper import Claim, Inputs, Paper, Scale

STEP = 1 / 32  # about the size of the initial weights, which would otherwise all round to 0
THROUGH = {
    "rounded": f"straight_through:fn=round,step={STEP}",
    "binary": f"straight_through:fn=sign,clip=1,step={STEP}",
}
# clip=0 lets no gradient through to a weight that is not 0, as the true derivative does.
TRUE = {
    "rounded": f"straight_through:fn=round,clip=0,step={STEP}",
    "binary": f"straight_through:fn=sign,clip=0,step={STEP}",
}
TWICE_CHANCE, MARGIN = 20, 0.5


def blocks(scale: Scale, inputs: Inputs) -> list[Block]:
    block = Block(
        model=("mlp:bias=false",),
        data=(inputs["mnist"],),
        size=(28,),
        rule=("dense", *THROUGH.values(), *TRUE.values()),
        layers=("linear",),
        batch=(100,),
        epochs=({"quick": 1, "standard": 6, "full": 100}[scale],),
        lr=(1e-3,),
        seeds=(1 if scale == "quick" else 3,),
        optimizer=("adam",),
        test_at=("best",),
        measure=("accuracy",),
    )
    return [block]


PAPER = Paper(
    name="straight-through",
    source="the straight-through estimator, as it is commonly used; no one paper's protocol",
    blocks=blocks,
    data={"mnist": "mnist"},
    claims=(
        *(
            Claim(
                f"with their true gradient, {kind} weights learn nothing",
                "no figure",
                stays_under(Setting(rule), TWICE_CHANCE),
            )
            for kind, rule in TRUE.items()
        ),
        *(
            Claim(
                f"straight through, {kind} weights are as accurate as full precision",
                "no figure",
                matches(Setting(rule), Setting("dense"), MARGIN),
            )
            for kind, rule in THROUGH.items()
        ),
    ),
    scaled_down=("Training takes 6 epochs; `--full` takes 100.",),
    changes=(
        "The protocol is ours: meProp's MLP and optimizer on MNIST, at batch 100.",
        "Every layer's weights are multiples of 1/32, or ±1/32. The network has no biases, which "
        "would learn on their own.",
        "The true gradient is `clip=0`: zero for every weight but an exact 0, as autograd gives.",
    ),
)
