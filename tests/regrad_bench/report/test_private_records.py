"""Reports of what earlier releases stored: credentials, home folders and tracebacks."""

from dataclasses import replace

from regrad_bench.records import RuleSpec
from regrad_bench.report import write_report
from regrad_bench.report.sharing import shareable


def test_no_file_of_a_report_holds_what_its_records_should_not(make_run, make_record):
    model, method = "net.py:build:token=LEAK01", "m.py:M:api_key=LEAK02"
    rule = RuleSpec("r.py:R", {"password": 987654, "url": "https://u:LEAK03@example.invalid/w"})
    traceback = 'Traceback (most recent call last):\n  File "x.py"\n    get("LEAK04")\nOSError: no'
    records = [
        make_record(measures=[], model=model, rule=rule, method=method),
        make_record(status="error", reason="LEAK01 and LEAK03 are refused in /home/LEAK05"),
        make_record(status="error", reason=traceback),
    ]
    command = f"regrad bench --model {model} --rule '{rule}' --method {method}"
    environment = replace(records[0].environment, command=command)
    run = make_run(*(replace(record, environment=environment) for record in records))

    written = write_report(run, ["svg", "latex"])

    texts = [path.read_text(encoding="utf-8") for path in written if path.suffix != ".png"]
    assert not [text for text in texts if "LEAK0" in text or "=987654" in text]
    assert "OSError: no" in (run / "report.html").read_text(encoding="utf-8")


def test_cells_that_differ_in_a_secret_alone_stay_apart(make_record):
    records = [make_record(model=f"net.py:build:token={each}") for each in ("first1", "second")]
    once = shareable(records)
    assert len({record.cell.model for record in once}) == 2
    assert shareable(once) == once
