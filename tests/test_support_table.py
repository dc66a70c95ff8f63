import runpy
from pathlib import Path


def test_the_table_of_what_works_with_what_is_current():
    support = runpy.run_path(Path(__file__).parents[1] / "docs" / "support.py")
    committed = support["PAGE"].read_text(encoding="utf-8")
    assert committed == support["page"](), "run python docs/support.py"
