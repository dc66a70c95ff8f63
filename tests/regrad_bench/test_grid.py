"""From TOML and flags to cells."""

import pytest

from regrad_bench.errors import UserError
from regrad_bench.grid import grid_names, load_blocks
from regrad_bench.jobs import plan_jobs

TWO_BLOCKS = """
model = "mlp"
batch = 8

[[block]]
method = ["hooks", "function"]
batch = [2, 4]
layers = ["fc1", "fc2"]

[[block]]
model = "small_cnn"
"""


@pytest.fixture
def plan(tmp_path):
    def plan(text, **flags):
        path = tmp_path / "grid.toml"
        path.write_text(text, encoding="utf-8")
        return plan_jobs(load_blocks(str(path), flags))

    return plan


def test_each_block_is_a_product_over_the_shared_keys(plan):
    cells = [job.cell for job in plan(TWO_BLOCKS)]
    assert [(cell.model, cell.method, cell.batch, cell.layers) for cell in cells] == [
        ("mlp", "hooks", 2, ("fc1", "fc2")),
        ("mlp", "hooks", 4, ("fc1", "fc2")),
        ("mlp", "function", 2, ("fc1", "fc2")),
        ("mlp", "function", 4, ("fc1", "fc2")),
        ("small_cnn", "auto", 8, ()),
    ]


def test_a_flag_replaces_its_key_in_every_block(plan):
    assert [job.cell.batch for job in plan(TWO_BLOCKS, batch=(3,))] == [3, 3, 3]


def test_a_cell_named_twice_runs_once_with_both_measures(plan):
    (job,) = plan("model = 'mlp'\n[[block]]\nmeasure = 'speed'\n[[block]]\nmeasure = 'accuracy'")
    assert job.measures == {"speed", "accuracy"}


def test_defaults_come_from_the_shipped_data(plan):
    (job,) = plan("\ufeffmodel = 'mlp'\r\nseeds = 2\r\n")
    assert (job.cell.data, job.cell.size, job.cell.recipe.seeds) == ("fashion-mini", 32, (0, 1))


def test_with_no_grid_and_no_model_the_grid_is_quick():
    assert load_blocks(None, {}) == load_blocks("quick", {})


@pytest.mark.parametrize("name", ["quick", "full"])
def test_the_shipped_grids_are_valid(name):
    assert name in grid_names()
    assert plan_jobs(load_blocks(name, {}))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("modle = 'mlp'", "'modle'.*'model'"),
        ("[[blocks]]\nmodel = 'mlp'", "'blocks'.*'block'"),
        ("[[block]]\nmodel = 'mlp'\nbacth = 2", "'bacth'.*'batch'"),
        ("[block]\nmodel = 'mlp'", r"\[\[block\]\]"),
        ("model = ", "TOML"),
        ("batch = 2", "model"),
        ("model = []", "empty"),
        ("model = 'mlp'\nbatch = 0", "block 1.*batch"),
        ("model = 'mlp'\nbatch = '8'", "block 1.*batch"),
        ("model = 'mlp'\nlr = nan", "lr"),
        ("model = 'mlp'\nlr = inf", "lr"),
    ],
)
def test_a_bad_grid_gets_one_message(plan, text, message):
    with pytest.raises(UserError, match=message):
        plan(text)
