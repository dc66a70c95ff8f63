from regrad_bench.execution import estimate


def test_a_dense_baseline_counts_once_and_not_at_all_when_it_is_finished(make_jobs, monkeypatch):
    monkeypatch.setattr(estimate, "_seconds_of", lambda _: 0.5)
    rules = ["dense", "topk:k=1", "prune:rounds=2,retrain=2"]
    jobs = make_jobs(rule=rules, epochs=3, seeds=2, measure="accuracy")
    epoch = 0.5 * (144 // 16)
    assert estimate.estimate_seconds(jobs) == 2 * epoch * (3 + 3 + 4)
    assert estimate.estimate_seconds(jobs[1:2], jobs[:1]) == 2 * epoch * 3


def test_each_round_of_pruning_is_timed(make_jobs, monkeypatch):
    monkeypatch.setattr(estimate, "_seconds_of", lambda _: 0)
    one, three = make_jobs(rule=["topk:k=1", "prune:rounds=3"], measure="speed")
    assert estimate.estimate_seconds([three]) == 3 * estimate.estimate_seconds([one]) > 0
