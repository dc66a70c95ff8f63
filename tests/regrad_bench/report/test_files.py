"""The files of a report: exports, hostile names in each, and a disk that fails."""

import csv
import re
import resource
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from made_up_records import build_budgeted, exact_curve
from regrad_bench.errors import UserError
from regrad_bench.records import append_record
from regrad_bench.report import write_report
from regrad_bench.report.latex import render_latex


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_command_exports_only_what_is_asked_for(regrad_command, make_run, make_record):
    run = make_run(make_record(measures=[]))
    result = regrad_command("report --export SVG --export latex", run)
    assert "cosine.svg, results.tex" in result.output
    always = {"records.jsonl", "summary.csv", "report.md", "report.html", "cosine.png"}
    assert set(contents(run)) == {*always, "cosine.svg", "results.tex"}
    assert regrad_command("report --export docx", run).exit_code == 2
    with pytest.raises(UserError, match="Did you mean 'latex'"):
        write_report(run, ["tex"])


def latex_rows(text):
    rows = [line.removesuffix(r"\\") for line in text.splitlines() if line.startswith(" ")]
    return [[cell.strip().replace(r"\ensuremath", "") for cell in row.split(" & ")] for row in rows]


def test_the_latex_table_has_a_dense_row_and_intervals_below_their_numbers(make_record):
    text = render_latex([make_record(measures=["speed", "memory"], model="small_cnn")])[
        "results.tex"
    ]
    assert latex_rows(text)[1:] == [
        ["rule", "speed-up", "speed-up", "peak, MB"],
        [r"\multicolumn{4}{l}{\textit{small\_cnn}}"],
        ["dense", r"1.00{\times}", r"1.00{\times}", "200.0"],
        ["topk, keep=0.25", r"2.00{\times}", r"1.50{\times}", "150.0"],
        ["", r"{\scriptsize (1.80–2.40)}", r"{\scriptsize (1.40–1.60)}", ""],
    ]


def test_a_long_latex_table_goes_on_in_further_files_and_loses_no_row(make_record):
    files = render_latex([make_record(n / 100) for n in range(1, 51)])
    assert list(files) == ["results.tex", "results_2.tex", "results_3.tex"]
    assert all(len(latex_rows(text)) < 50 and "{resnet18}" in text for text in files.values())
    assert "".join(files.values()).count(" topk, keep=") == 50


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="no pdflatex on PATH")
def test_latex_tables_compile_and_fit_a_page(make_record, tmp_path):
    curves = exact_curve([0.6, 0.7, 0.8]), exact_curve([0.3, 0.4, 0.5], 0.5)
    records = [build_budgeted(*curves, keep=n / 100) for n in range(1, 13)]
    records.append(make_record(status="error", reason="*a|b_c & {d} " + "long" * 40))
    floats = (rf"\begin{{table}}{text}\end{{table}}" for text in render_latex(records).values())
    start = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "paper.tex").write_text("\n".join([start, *floats, r"\end{document}"]), "utf-8")
    log = subprocess.check_output(["pdflatex", "-interaction=nonstopmode", "paper"], cwd=tmp_path)
    assert not re.search(b"Overfull|too large", log)


def test_hostile_names_start_no_latex_command_column_or_comment(hostile_run):
    for name in ("failures.tex", "results.tex"):
        text = (hostile_run / name).read_text(encoding="utf-8")
        rows = [line for line in text.splitlines() if line.startswith(" ")]
        assert "^^" not in text
        escapes, own = {"textbackslash", "textasciitilde", "ensuremath"}, {"multicolumn", "textit"}
        assert set(re.findall(r"\\([a-z]+)", "".join(rows))) == escapes | own
        for row in rows:
            separators = 0 if "multicolumn" in row else rows[0].count("&")
            assert re.findall(r"(?<!\\)[&%$#_^~]", row) == ["&"] * separators
        assert any(row.startswith(" {}[x]") for row in rows)
        assert not any(row.lstrip().startswith(("[", "*")) for row in rows)


def test_hostile_names_make_no_markdown(hostile_run):
    text = (hostile_run / "report.md").read_text(encoding="utf-8")
    page = MarkdownIt().enable("table").render(text)
    assert re.findall(r'(?:href|src)="(.*?)"', page) == ["summary.csv", "cosine.png"]
    assert not re.search("<script|<em|<img src=x|[\x1b\u202e]", page)
    assert page.count("<pre>") == 2


def test_hostile_names_add_no_row_to_the_csv(hostile_run, hostile):
    with (hostile_run / "summary.csv").open(encoding="utf-8", newline="") as file:
        models = [row["model"] for row in csv.DictReader(file)]
    assert models == [hostile.replace("\r", "\n")] * 2


def test_hostile_names_leave_the_svg_well_formed(hostile_run):
    tags = {
        each.tag.partition("}")[2] for each in ElementTree.parse(hostile_run / "cosine.svg").iter()
    }
    assert "path" in tags
    assert (
        ElementTree.parse(hostile_run / "cosine.svg").getroot().get("width") == f"{3.25 * 72:g}pt"
    )
    assert not {"script", "img", "image"} & tags


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="no pdftotext on PATH")
def test_the_pdf_holds_dollars_as_dollars_and_no_title_or_caption(hostile_run):
    text = subprocess.check_output(["pdftotext", hostile_run / "cosine.pdf", "-"]).decode()
    assert "cosine" in text and r"$\frac{$" in text.replace("\n", "")
    assert "Cosine to the dense gradient" not in text and "direction" not in text


def test_a_full_disk_leaves_the_last_report_as_it_was(make_run, make_record):
    run = make_run(make_record(status="error", reason="first"))
    write_report(run)
    append_record(run, make_record(status="error", reason="second"))
    before, limits = contents(run), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4000, limits[1]))  # room for all but the HTML
    try:
        with pytest.raises(UserError, match=r"Cannot write the report in .*File too large"):
            write_report(run)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(run) == before


def test_what_a_kill_left_is_cleared_by_the_next_report(make_run):
    left = make_run() / ".unfinished-report-abc"
    left.mkdir()
    (left / "report.md").write_text("# Bench")
    write_report(left.parent)
    assert not left.exists()


def test_a_folder_in_the_way_is_named(regrad_command, make_run):
    run = make_run()
    (run / "report.html").mkdir()
    result = regrad_command("report", run)
    assert (result.exit_code, "report.html: Is a directory" in result.output) == (2, True)


def test_exports_are_redrawn_with_the_report_or_go_with_their_results(make_run, make_record):
    failed = make_record(status="error", reason="first")
    run = make_run(make_record(measures=[], model="before"), failed)
    write_report(run, ["svg", "latex"])
    (run / "paper.tex").write_text("mine")
    (run / "records.jsonl").unlink()
    append_record(run, record := make_record(measures=[], model="after"))

    write_report(run)

    write_report(fresh := make_run(record), ["svg", "latex"])
    assert contents(run) == contents(fresh) | {"paper.tex": b"mine"}
