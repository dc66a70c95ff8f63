"""Made-up records whose numbers follow from their settings."""

from dataclasses import replace
from pathlib import Path
from statistics import fmean, stdev
from tempfile import mkdtemp

import pytest

from regrad_bench import records as r
from regrad_bench.report import write_report
from regrad_bench.report.rule_labels import write_labels

PEAKS = 200_000_001, 150_000_001  # dense, and with the rule
ENVIRONMENT = r.Environment(
    started="2026-01-02T03:04:05Z",
    command="regrad bench --model resnet18",
    commit="abc1234",
    dirty=True,
    versions={"python": "3.11.9", "torch": "2.9.0"},
    system="Linux",
    cpu="Example CPU",
    isa="avx2",
    threads=2,
)


def scores(mean):
    def training(seed):
        curve = [r.CurvePoint(e, 2 / (e + mean + seed / 9), mean - 0.2 / e) for e in (1, 2, 3)]
        return r.Training(seed, mean, False, tuple(curve))

    return r.Scores(mean, 0.01, (training(0), training(1)))


def build_record(
    keep=0.25, status="ok", reason="", measures=("speed", "memory", "accuracy"), **cell
):
    """The backward speed-up is 0.5 / keep, and accuracy is 0.7 + keep / 2."""
    defaults = {
        "model": "resnet18",
        "data": "fashion-mini",
        "size": 32,
        "rule": r.RuleSpec("topk", {"keep": keep}),
        "layers": (),
        "method": "auto",
        "device": "cpu",
        "dtype": "float32",
        "batch": 64,
        "recipe": r.Recipe(3, 0.05, (0, 1)),
    }
    settings = r.Cell(**defaults | cell)
    gain = 0.5 / keep
    layers = [
        r.LayerCheck(f"layer{n}.0.conv1", "hooks", 1e-7, keep ** (1 / n), 0.5) for n in range(1, 21)
    ]
    measured = {
        "speed": r.Speed(
            backward=r.Speedup(gain, 0.9 * gain, 1.2 * gain),
            step=r.Speedup(1.5, 1.4, 1.6),
            dense=r.StepTimes(0.03, 0.06, 0.01),
            rule=r.StepTimes(0.03, 0.06 / gain, 0.01),
            pairs=9,
        ),
        "memory": r.Memory(
            *(r.Footprint(peak, 10**8, (10**7, 10**8, peak, 10**7)) for peak in PEAKS)
        ),
        "accuracy": r.Accuracy(scores(0.9), scores(0.7 + keep / 2), 100 * settings.recipe.epochs),
    }
    return r.Record(
        settings,
        status,
        ENVIRONMENT,
        reason,
        check=r.Check(2e-7, tuple(layers)),
        **{name: measured[name] for name in measures if status == "ok"},
    )


def scores_of(trainings):
    full = tuple(each for each in trainings if each.budget == 1)
    values = [each.test_accuracy for each in full]
    others = tuple(each for each in trainings if each.budget != 1)
    return r.Scores(fmean(values), stdev(values) if values[1:] else None, full, others)


def exact_curve(means, cost=None, budgets=(0.25, 0.5, 1.0), seeds=(0, 1, 2), spread=0.002):
    """Trainings of 400 steps times their budget, whose seeds lie evenly about `means`."""
    return tuple(
        r.Training(
            seed,
            score := mean + spread * (seed - fmean(seeds)) * (-1 if cost else 1),
            False,
            (r.CurvePoint(3 * budget, 1.0, score),),
            budget=budget,
            steps=round(400 * budget),
            paired=(r.PairedStep(1, 1.0, cost), r.PairedStep(2, 1.0, cost)) if cost else (),
            examples=r.ExampleScores.of([score - 0.1, score + 0.1] * 1000),
        )
        for budget, mean in zip(budgets, means, strict=True)
        for seed in seeds
    )


def build_budgeted(dense, trained, metric="accuracy", higher_is_better=True, **settings):
    """From the trainings of both sides at all budgets."""
    budgets = tuple(sorted({each.budget for each in dense}))
    seeds = tuple(sorted({each.seed for each in dense}))
    record = build_record(**{"recipe": r.Recipe(3, 0.05, seeds, budgets=budgets)} | settings)
    sides, size = map(scores_of, (dense, trained)), dense[0].examples.count
    return replace(record, accuracy=r.Accuracy(*sides, 400, size, metric, higher_is_better))


def build_pruned(criterion="l1", **settings):
    """Two rounds, each of which halves the parameters and takes 10 points off the accuracy."""
    rule = r.RuleSpec("prune", {"rounds": 2, "criterion": criterion})
    record = build_record(rule=rule, **settings)
    trained = record.accuracy is not None
    rounds = [
        r.Round(
            r.Size(4000 // 2**number, 10**7 // number - 10**6),
            record.speed,
            record.memory,
            scores(0.5) if trained else None,
            scores(0.9 - number / 10) if trained else None,
        )
        for number in (1, 2)
    ]
    return replace(record, pruning=r.Pruning(r.Size(4000, 10**7), tuple(rounds)))


def build_attacked(rule, hits):
    """`hits` of 20 images reach their target on the victim; the others leave it in 9th place."""
    attack = r.Attack(("victim",), iterations=100, images=20)
    record = build_record(rule=r.RuleSpec(rule, {}), measures=[], attack=attack)
    transfer = [
        r.Transfer(model, 0, at, 0.5, (1,) * count + (9,) * (20 - count))
        for model, last in (("resnet18", 20), ("victim", hits))
        for at, count in ((0, 0), (100, last))
    ]
    return replace(record, transfer=tuple(transfer))


@pytest.fixture
def make_attacked():
    return build_attacked


@pytest.fixture
def make_pruned():
    return build_pruned


@pytest.fixture
def make_record():
    return build_record


@pytest.fixture
def thirty_records():
    return [
        build_record(keep, model=model, method=method, batch=batch)
        for model, batch in (("resnet18", 64), ("mobilenet_v2", 16))
        for keep in (0.05, 0.1, 0.25)
        for method in ("hooks", "function", "saved_tensors", "fused_cpu", "auto")
    ]


@pytest.fixture
def make_run(tmp_path):
    """Write records to a new folder."""

    def make(*records):
        folder = Path(mkdtemp(dir=tmp_path))
        (folder / r.RECORDS_FILE).touch()
        for record in records:
            r.append_record(folder, record)
        return folder

    return make


@pytest.fixture(scope="session")
def hostile():
    """Text that HTML, Markdown, LaTeX, matplotlib, a spreadsheet or a terminal would act on."""
    return (
        "[x](y)</td><script>document.title='run'</script><img src=x>|*b*"
        r"$\frac{$\input{z}%&#_^^M~" + "\x1b[2J\u202e\r=1+1 猫"
    )


@pytest.fixture(scope="session")
def hostile_run(tmp_path_factory, hostile):
    """A report with every export, of a run that has the text wherever a user can put any."""
    folder = tmp_path_factory.mktemp("hostile")
    names = {"model": hostile, "data": hostile, "rule": r.RuleSpec(hostile, {"a": hostile})}
    check = r.Check(0.0, (r.LayerCheck(hostile[-22:], "hooks", 0.0, 0.5, 0.5),))
    for record in (
        replace(build_record(measures=[], **names), check=check),
        build_record(status="error", reason=hostile, **names),
    ):
        machine = replace(ENVIRONMENT, command=hostile, cpu=hostile, threads=len(record.status))
        r.append_record(folder, replace(record, environment=machine))
    write_labels(folder, {"dense": hostile})
    write_report(folder, ["pdf", "svg", "latex"])
    return folder


def within(old, new):
    """Whether all of the old JSON is in the new."""
    if isinstance(old, dict):
        return all(within(part, new[key]) for key, part in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(within, old, new))
    return old == new
