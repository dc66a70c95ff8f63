"""meProp on the MNIST MLP."""

from dataclasses import replace

from regrad_bench.config.settings import Block
from regrad_bench.papers.criteria import Setting, beats, matches, speeds_up_backward, steps_faster
from regrad_bench.papers.paper import Claim, Inputs, Paper, Scale

BATCH, UNIFIED_BATCH, WIDE_BATCH = 10, 50, 1024
NARROW, WIDE = "mlp:width=20", "mlp:width=8192"
WIDE_SPEEDUPS = {8: 11.8, 64: 9.7, 512: 3.6}  # by k, on a GTX 1080
TRAINED_K = {"quick": (20,), "standard": (20, 80), "full": (5, 20, 80)}
MARGIN, GOAL = 0.2, 10


def per_example(k: int) -> str:
    return f"topk:k={k},dense_bias=true"


def unified(k: int, row_sparse: bool = False) -> str:
    return f"topk:k={k},scope=channel,dense_bias=true{',row_sparse=true' * row_sparse}"


def blocks(scale: Scale, inputs: Inputs) -> list[Block]:
    quick = scale == "quick"
    trained = Block(
        model=("mlp",),
        data=(inputs["mnist"],),
        size=(28,),
        rule=("dense", *map(per_example, TRAINED_K[scale])),
        batch=(BATCH,),
        epochs=(1 if quick else 20,),
        lr=(1e-3,),
        seeds=(1 if quick else 3,),
        optimizer=("adam",),
        test_at=("best",),
        normalise=(False,),
        measure=("accuracy",),
    )
    together = (*map(unified, (30,) if quick else (10, 30, 80)), unified(30, row_sparse=True))
    in_unison = replace(trained, rule=("dense", *together), batch=(UNIFIED_BATCH,))
    # A recipe of its own keeps each timed cell apart from the trained one, for --untimed.
    timed = replace(
        trained,
        rule=tuple(map(per_example, (20,) if quick else (5, 20, 80))),
        measure=("speed",),
        seeds=(1,),
        test_at=("end",),
    )
    grid = [
        trained,
        replace(trained, model=(NARROW,), rule=("dense",)),
        in_unison,
        timed,
        replace(timed, rule=together, batch=(UNIFIED_BATCH,)),
    ]
    wide = (*map(unified, WIDE_SPEEDUPS), unified(64, row_sparse=True))
    return grid if quick else [*grid, replace(timed, model=(WIDE,), rule=wide, batch=(WIDE_BATCH,))]


def _at(rule: str, batch: int = BATCH) -> Setting:
    return Setting(rule, batch=batch, model=WIDE if batch == WIDE_BATCH else "mlp")


PAPER = Paper(
    name="meprop",
    source="Sun et al. 2017, arXiv 1706.06197, and github.com/lancopku/meProp",
    blocks=blocks,
    data={"mnist": "mnist"},
    claims=(
        Claim(
            "k=20 per example is as accurate as dense",
            "98.01% against 97.82%",
            matches(_at(per_example(20)), _at("dense"), MARGIN),
        ),
        Claim(
            "k=20 is more accurate than dense",
            "98.01% against 97.82%",
            beats(_at(per_example(20)), _at("dense")),
        ),
        Claim(
            "k=20 beats a dense net of 20 hidden units",
            "98.01% against 95.77%",
            beats(_at(per_example(20)), Setting("dense", NARROW)),
        ),
        Claim(
            "k=80 per example is as accurate as dense",
            "98.27% against 98.20%",
            matches(_at(per_example(80)), _at("dense"), MARGIN),
        ),
        Claim(
            "unified k=30 is as accurate as dense",
            "98.08% against 97.97%",
            matches(_at(unified(30), UNIFIED_BATCH), _at("dense", UNIFIED_BATCH), MARGIN),
        ),
        Claim(
            "unified k=30 is as accurate as dense when only its rows are updated",
            "no figure",
            matches(_at(unified(30, True), UNIFIED_BATCH), _at("dense", UNIFIED_BATCH), MARGIN),
        ),
        *(
            Claim(
                f"k={k} per example speeds up the backward pass",
                f"{speedup}×",
                speeds_up_backward(_at(per_example(k)), speedup),
            )
            for k, speedup in {20: 21.4, 80: 5.9}.items()
        ),
        *(
            Claim(
                f"unified k={k} speeds up the backward pass at hidden size 8192",
                f"{speedup}×",
                speeds_up_backward(_at(unified(k), WIDE_BATCH), speedup),
            )
            for k, speedup in WIDE_SPEEDUPS.items()
        ),
        *(
            Claim(
                f"there, k=64 reaches our own goal of {GOAL}×, with a {kind} weight gradient",
                "no figure",
                speeds_up_backward(_at(unified(64, row_sparse), WIDE_BATCH), GOAL, fraction=1),
            )
            for kind, row_sparse in {"dense": False, "row-sparse": True}.items()
        ),
        Claim(
            "there, at k=64, updating only the touched rows speeds up the step further",
            "no figure",
            steps_faster(_at(unified(64, True), WIDE_BATCH), _at(unified(64), WIDE_BATCH)),
        ),
    ),
    scaled_down=("Per example, k=5 is timed but not trained.",),
    changes=(
        "The development set is a random 6,000 training images, not the first 5,000.",
        "Weights start as PyTorch's Linear sets them.",
        "The baseline for speed is PyTorch's dense autograd on the same device. The paper's is its "
        "own C# framework, and a GTX 1080 at hidden size 8192. We time the whole backward pass.",
        "Adam updates every row, but for the cells with `row_sparse`.",
    ),
)
