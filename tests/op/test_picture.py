import runpy
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def test_the_picture_of_windows_is_current():
    drawn = runpy.run_path(str(DOCS / "draw_windows.py"))["draw"]()
    assert drawn == (DOCS / "windows.svg").read_text(), "run `make docs-picture`"
