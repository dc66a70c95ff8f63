"""From TOML and flags to cells."""

import pytest

from regrad_bench.config.grid import grid_names, load_blocks
from regrad_bench.config.settings import Block
from regrad_bench.errors import UserError
from regrad_bench.execution.planning import plan_jobs
from regrad_bench.papers.attack.settings import AttackBlock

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
        return plan_jobs(load_blocks(str(path), flags, AttackBlock))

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


@pytest.mark.parametrize("name", ["tour", "quick", "full"])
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
        ("model = 'mlp'\nthreads = 2", "flag --threads"),
        ("model = “mlp”", "line 1.*left double quotation mark"),
        ("model =\u00a0'mlp'\nbatch = 2", "line 1.*no-break"),
        ('model = "mlp"\ndata = "C:\\Users\\me"\n', "line 2.*forward slashes"),
        ('model = "mlp"\ndata = "photos\\train"', "data.*backslash"),
        ("model = 'mlp'\ndata = 'photos\\train'", "data.*backslash"),
        ("model = 'mlp'\nbatch = \u20138", "line 2.*en dash"),
        ("model = 'mlp'\n\u200bbatch = 8", "line 2.*zero width space"),
        ("model = 'mlp'\nseeds = 10_000_000_000", "at most 1,000"),
        ("model = '~no-such-user/mine.py:build'", "Unknown file '~no-such-user"),
        ("model = 'a'\nvictims = 'b'\nmeasure = 'transfer'\ndata = '~no-such-user'", "There is no"),
    ],
)
def test_a_bad_grid_gets_one_message(plan, text, message):
    with pytest.raises(UserError, match=message):
        plan(text)


@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_grid_saved_on_windows_reads_like_a_clean_one(tmp_path, encoding, line_end):
    path = tmp_path / "grid.toml"
    path.write_text("model = 'mlp'\ndata = 'café'\n", encoding, newline=line_end)
    assert load_blocks(str(path), {}) == [Block(model=("mlp",), data=("café",))]


def test_a_grid_in_a_code_page_is_told_so(tmp_path):
    path = tmp_path / "grid.toml"
    path.write_text("model = 'mlp'  # café\n", "cp1252")
    with pytest.raises(UserError, match="Save it as UTF-8"):
        load_blocks(str(path), {})


def test_the_limits_hold_before_anything_is_expanded(tmp_path):
    def load(text):
        (tmp_path / "grid.toml").write_text(f"model = 'mlp'\n{text}")
        return load_blocks(str(tmp_path / "grid.toml"), {})

    hundred = list(range(1, 101))
    largest = f"[[block]]\nbatch = {hundred}\nepochs = {hundred}\n"
    assert load(largest)
    for text, message in {
        f"{largest}[[block]]": "block 2.*10,001 cells",
        f"{largest}size = {hundred}\nlr = {hundred}\nseeds = {hundred}": "10,000,000,000 cells",
        f"layers = {['fc'] * 1001}": "1,000 names",
        "#" * 2**20: "1 MiB",
    }.items():
        with pytest.raises(UserError, match=message):
            load(text)


@pytest.mark.parametrize("key", ["size", "batch", "epochs", "seeds", "iterations", "images"])
def test_an_absurd_count_in_a_grid_is_refused(plan, key):
    with pytest.raises(UserError, match=f"block 1: {key} is .*at most"):
        plan(f"model = 'mlp'\n{key} = [1, {10**30}]")


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--threads 99999999999", "1<=x<=1024"),
        (f"--workers {10**30}", "1<=x<=1024"),
        ("--epochs 99999999999", "at most 100,000"),
        ("--slurm cpus-per-task=99999", "1 to 1024"),
        ("--slurm time=1h", "minutes"),
        (f"--rule topk:k={10**30}", "64 bits"),
        ("--rule prune:retrain=99999999999", "at most 100,000"),
    ],
)
def test_an_absurd_flag_gets_a_message(regrad_command, flag, message):
    result = regrad_command(f"bench --model mlp --dry-run {flag}")
    assert (result.exit_code, message in result.output) == (2, True)
