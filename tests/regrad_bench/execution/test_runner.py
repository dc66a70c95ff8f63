import signal
from dataclasses import replace
from unittest.mock import Mock

import regrad
from regrad_bench.execution import cell, layouts
from regrad_bench.execution.runner import run_jobs
from regrad_bench.measure import accuracy, stages
from regrad_bench.measure.trainings import Trainings


class Fatal(str):
    """Kills the process that unpickles it, as the kernel kills one that has used up the memory."""

    def __reduce__(self):
        return signal.raise_signal, (signal.SIGKILL,)


def test_a_killed_cell_becomes_a_record_and_the_run_goes_on(make_jobs, environment):
    (job,) = make_jobs(measure="memory")
    fatal = replace(job, task=replace(job.task, source=Fatal(job.task.source)))
    killed, after = run_jobs([fatal, job], environment)
    assert (killed.status, after.status) == ("error", "ok")
    assert "memory" in killed.reason
    assert after.memory.rule.peak_bytes > 0


def test_an_exception_keeps_what_was_measured(make_jobs, environment, in_process, monkeypatch):
    failure = MemoryError("in /home/someone/kernel.cpp")
    monkeypatch.setattr(stages, "measure_memory", Mock(side_effect=failure))
    (record,) = run_jobs(make_jobs(), environment)
    assert (record.status, record.reason) == ("error", "MemoryError: in kernel.cpp")
    assert record.check and record.speed


def test_cells_that_cannot_run_say_why(make_jobs, environment, in_process):
    jobs = make_jobs(method="fused_cuda") + make_jobs(batch=1000)
    unsupported, too_large = run_jobs(jobs, environment)
    assert (unsupported.status, too_large.status) == ("unsupported", "error")
    assert "fused_cuda" in unsupported.reason
    assert "smaller batch" in too_large.reason


def test_a_dense_baseline_is_trained_once_for_each_recipe(
    make_jobs, environment, in_process, monkeypatch
):
    train = Mock(wraps=accuracy.train)
    monkeypatch.setattr(accuracy, "train", train)
    jobs = make_jobs(rule=["topk:k=1", "topk:k=9"], lr=[0.01, 0.02], measure="accuracy")
    dense = [record.accuracy.dense for record in run_jobs(jobs, environment)]
    assert sum(call.args[1] is None for call in train.call_args_list) == 2
    assert dense[0] == dense[2] != dense[1] == dense[3]


def test_what_is_measured_is_what_was_checked(make_jobs, environment, in_process, monkeypatch):
    verify, apply = Mock(wraps=regrad.verify), Mock(wraps=regrad.apply)
    monkeypatch.setattr(regrad, "verify", verify)
    monkeypatch.setattr(regrad, "apply", apply)
    monkeypatch.setattr(layouts, "_clearly_faster", lambda *_: False)
    (record,) = run_jobs(make_jobs(model="small_cnn", method="auto"), environment)

    assert list(record.methods) == [f"conv{number}" for number in range(1, 7)]
    assert "auto" not in record.methods.values()
    applied = [call.kwargs["method"] for call in apply.call_args_list]
    assert applied == [record.methods] * (record.speed.builds + 1)  # and once for memory
    models = [call.args[0] for call in verify.call_args_list + apply.call_args_list]
    assert [model.conv2.weight.stride(1) for model in models] == [1] * len(models)
    assert record.layout == "channels_last"


def test_the_folder_of_the_data_becomes_its_label(make_jobs, environment, tmp_path, monkeypatch):
    folder = tmp_path / "my photos" / "stripes"
    folder.mkdir(parents=True)
    (job,) = make_jobs()
    job = replace(job, task=replace(job.task, source=str(folder)))
    monkeypatch.setattr(cell, "digests_of", Mock(side_effect=OSError(f"{folder}/a/1.png")))
    assert cell.run_cell(job, None, Trainings(), environment).reason == "OSError: stripes/a/1.png"


def test_reuse_trains_only_what_is_missing(make_jobs, environment, in_process, monkeypatch):
    earlier = list(run_jobs(make_jobs(measure="accuracy"), replace(environment, commit="old")))
    jobs = make_jobs(measure="accuracy", seeds=2) + make_jobs(measure="accuracy", lr=0.01)
    afresh = list(run_jobs(jobs, environment))
    train = Mock(wraps=accuracy.train)
    monkeypatch.setattr(accuracy, "train", train)
    records = list(run_jobs(jobs, environment, earlier))
    assert [call.args[2].seed for call in train.call_args_list] == [1, 1, 0, 0]
    assert [training.commit for training in records[0].accuracy.rule.trainings] == ["old", None]
    assert [r.accuracy.rule.mean for r in records] == [r.accuracy.rule.mean for r in afresh]
