from dataclasses import replace
from unittest.mock import Mock

import pytest

from regrad_bench.errors import UserError
from regrad_bench.execution import resuming
from regrad_bench.records import (
    RECORDS_FILE,
    Footprint,
    Memory,
    Record,
    append_record,
    read_records,
)


def resumed(folder, jobs):
    return resuming.resumed(folder, jobs, lambda *_: [])


@pytest.fixture
def run(tmp_path, make_jobs, environment):
    """Three jobs, their records' lines, and the file that holds them. The second failed."""
    jobs = make_jobs(batch=[2, 4, 8])
    for job, status in zip(jobs, ("ok", "error", "wrong"), strict=True):
        append_record(tmp_path, Record(job.cell, status, environment))
    path = tmp_path / RECORDS_FILE
    return jobs, path.read_bytes().splitlines(keepends=True), path


@pytest.mark.parametrize(("cut", "kept"), [(0, [0, 2]), (1, [0, 2]), (2, [0]), (99, [0])])
def test_errors_and_a_torn_line_are_dropped_and_the_rest_stays(run, cut, kept):
    jobs, lines, path = run
    path.write_bytes(b"".join(lines)[: -cut or None])
    mode = path.stat().st_mode
    with resumed(path.parent, jobs) as finished:
        assert [record.cell for record in finished.records] == [jobs[i].cell for i in kept]
    assert path.stat().st_mode == mode
    assert path.read_bytes() == b"".join(lines[i] for i in kept)


@pytest.mark.parametrize("damaged", [False, True])
def test_another_grid_or_a_damaged_record_is_refused_and_left_alone(run, damaged):
    jobs, lines, path = run
    path.write_bytes(before := b"".join([*lines, b"{\n" * damaged]))
    message = "line 4" if damaged else "other settings"
    with (
        pytest.raises(UserError, match=message),
        resumed(path.parent, jobs if damaged else jobs[:2]),
    ):
        pass
    assert path.read_bytes() == before


def test_taking_the_folder_reads_its_records_once(run, monkeypatch):
    jobs, _, path = run
    monkeypatch.setattr(resuming, "read_lines", read := Mock(wraps=resuming.read_lines))
    with resumed(path.parent, jobs):
        assert read.call_count == 1


def test_a_second_writer_is_refused_while_the_first_runs(tmp_path):
    with (
        resumed(tmp_path, []),
        pytest.raises(UserError, match="Another run"),
        resumed(tmp_path, []),
    ):
        pass
    with resumed(tmp_path, []) as finished:
        assert finished.records == []


def test_a_folder_of_other_files_is_refused(tmp_path):
    (tmp_path / "report.md").write_text("mine")
    with pytest.raises(UserError, match="neither empty nor a run"), resumed(tmp_path, []):
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["report.md"]


def test_what_a_kill_leaves_is_cleared_unread(run):
    jobs, lines, path = run
    folder = path.parent
    path.write_bytes(b"".join([*lines, lines[0]]))  # a record that was about to be replaced
    (folder / "records.draft").write_text("half")
    (folder / ".workers-old").mkdir()
    (folder / ".workers-old" / "1_0_result.pkl").write_text("no pickle")
    with resumed(folder, jobs):
        assert {each.name for each in folder.iterdir()} == {RECORDS_FILE, ".lock"}
    assert path.read_bytes() == lines[2] + lines[0]


def test_cells_that_records_cannot_tell_apart_are_not_resumed(run):
    jobs, _, path = run
    namesake = replace(jobs[0], task=replace(jobs[0].task, source="elsewhere/stripes"))
    with pytest.raises(UserError, match="one name"), resumed(path.parent, [*jobs, namesake]):
        pass


def test_runs_started_in_one_second_get_their_own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders = {resuming.new_folder().resolve() for _ in range(3)}
    assert folders == set((tmp_path / "results" / "latest").iterdir())
    assert len(folders) == 3


def test_a_file_in_the_way_of_a_new_folder_gets_a_message(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "results").touch()
    with pytest.raises(UserError, match="results/latest"):
        resuming.new_folder()


@pytest.mark.parametrize("later", ["unsupported", "error", "wrong"])
@pytest.mark.parametrize("killed", [False, True])
def test_no_later_status_erases_a_measurement(tmp_path, make_jobs, environment, later, killed):
    jobs = make_jobs()
    measured = Record(jobs[0].cell, "ok", environment, memory=Memory(*[Footprint(2, 1)] * 2))
    for record in (measured, failed := Record(jobs[0].cell, later, environment)):
        append_record(tmp_path, record)
    if not killed:
        resuming.drop_replaced(tmp_path)
    with resumed(tmp_path, jobs) as stored:
        assert (
            stored.records == read_records(tmp_path) == [failed if later == "wrong" else measured]
        )
    if later == "wrong":  # its figures must not stand, but they are kept
        assert read_records(tmp_path / "outdated") == [measured]


def test_what_a_failed_cell_had_measured_is_set_aside(tmp_path, make_jobs, environment):
    jobs = make_jobs()
    failed = Record(jobs[0].cell, "error", environment, memory=Memory(*[Footprint(2, 1)] * 2))
    append_record(tmp_path, failed)
    for _ in range(2):
        with resumed(tmp_path, jobs) as stored:
            assert (stored.records, read_records(tmp_path / "outdated")) == ([], [failed])
