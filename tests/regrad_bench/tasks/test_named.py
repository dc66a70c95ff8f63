import pytest
import torch

from regrad_bench.config.grid import load_blocks
from regrad_bench.data import load_data
from regrad_bench.data.loading import MEMORY_VARIABLE
from regrad_bench.errors import UserError
from regrad_bench.execution.planning import plan_jobs
from regrad_bench.tasks.named import NAMED_TASKS, check_fixed

SHADES = """import torch
def load():
    shades = [0, 20, 1, 21, 2, 10, 3, 4, 22, 23, 11, 5]
    return [[(torch.full((1, 4, 4), s, dtype=torch.uint8), s // 10) for s in shades]] * 3
"""


def planned(**flags):
    return plan_jobs(load_blocks(None, flags))


def test_a_name_stands_for_its_settings_and_a_flag_changes_the_recipe():
    (usual,), (other,) = planned(task="cnn-scratch"), planned(task="cnn-scratch", lr=0.05)
    cell = usual.cell
    assert (cell.task, cell.model, cell.data) == ("cnn-scratch", "vgg11_bn", "cifar10")
    assert (cell.recipe.budgets, cell.recipe.seeds) == ((0.25, 0.5, 1), (0, 1, 2))
    assert (usual.measures, str(cell.rule)) == ({"accuracy"}, "dense")
    assert cell.recipe.lr != other.cell.recipe.lr == 0.05


@pytest.mark.parametrize("flags", [{"model": "mlp"}, {"size": 64}, {"per_class": 3}])
def test_what_makes_the_problem_is_fixed(flags):
    with pytest.raises(UserError, match=f"cnn-scratch fixes {next(iter(flags))}"):
        planned(task="cnn-scratch", **flags)


def test_a_folder_may_stand_for_the_checkpoint_but_no_other_owners_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    choice = NAMED_TASKS["vit-finetune"] | {"task": "vit-finetune", "model": "mine/dinov2-small"}
    with pytest.raises(UserError, match="fixes model at facebook/dinov2-small"):
        check_fixed(choice)
    (tmp_path / choice["model"]).mkdir(parents=True)
    check_fixed(choice)


def test_other_data_is_refused(stripes):
    (job,) = planned(task="cnn-scratch", data=str(stripes))
    with pytest.raises(UserError, match="10 classes, and stripes has 4"):
        job.workload()


def test_a_mistyped_name_gets_the_right_one():
    with pytest.raises(UserError, match="Did you mean 'vit-finetune'"):
        planned(task="vit_finetune")


@pytest.mark.parametrize("memory", ["2", "0"])
def test_the_first_images_of_each_class(make_jobs, tmp_path, monkeypatch, memory):
    monkeypatch.setenv(MEMORY_VARIABLE, memory)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    load_data.cache_clear()
    (tmp_path / "shades.py").write_text(SHADES)
    (job,) = make_jobs(data=f"{tmp_path}/shades.py:load", per_class=3, test_per_class=1, batch=2)
    data = job.workload().data

    def shades(split):
        found = split.images[torch.arange(len(split))][:, 0, 0, 0]
        assert torch.equal(found // 10, split.labels)
        return sorted(found.tolist())

    assert shades(data.train) == [0, 1, 2, 10, 11, 20, 21, 22]
    assert (shades(data.test), len(data.validation)) == ([0, 10, 20], 12)
