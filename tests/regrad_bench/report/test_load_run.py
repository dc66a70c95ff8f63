import subprocess
import sys

import pandas as pd
import pytest

from regrad_bench import load_run
from regrad_bench.errors import UserError
from regrad_bench.records import read_records
from regrad_bench.report.summary import write_summary


def test_it_is_the_summary_with_names_as_they_are(make_run, make_record, make_pruned):
    records = [make_record(0.3, model="=mine"), make_pruned(), make_record(status="error")]
    run = make_run(*records)
    write_summary(records, run / "summary.csv")
    table, stored = load_run(str(run)), pd.read_csv(run / "summary.csv")
    assert list(table) == list(stored)
    numbers = list(table.select_dtypes("number"))
    pd.testing.assert_frame_equal(table[numbers].astype(float), stored[numbers].astype(float))
    assert (table.model[0], table.backward_speedup[0]) == ("=mine", 0.5 / 0.3)


def test_types_do_not_depend_on_what_was_measured(make_run, make_record):
    full, failed, empty = (
        load_run(make_run(*records)).dtypes.astype(str).to_dict()
        for records in ([make_record()], [make_record(status="error")], [])
    )
    assert full == failed == empty
    names = "model", "peak_bytes", "backward_speedup", "augment"
    assert [full[name] for name in names] == ["string", "Int64", "float64", "bool"]


def test_records_are_read_from_a_path_given_as_text(make_run, make_record):
    assert read_records(str(make_run(make_record()))) == [make_record()]


def test_a_folder_that_is_no_run_is_named(tmp_path):
    with pytest.raises(UserError, match="is not a run"):
        load_run(tmp_path)


def test_loading_and_comparing_import_neither_torch_nor_matplotlib(make_run, make_record):
    code = """
import sys, regrad_bench.cli
regrad_bench.load_run(sys.argv[1])
regrad_bench.cli.main(["compare", sys.argv[1], sys.argv[1]], standalone_mode=False)
print(*sys.modules)"""
    output = subprocess.check_output([sys.executable, "-c", code, make_run(make_record())])
    assert {"pandas", "torch", "matplotlib"} & set(output.decode().split()) == {"pandas"}
