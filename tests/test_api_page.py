import runpy
from pathlib import Path


def test_api_page_matches_the_docstrings():
    namespace = runpy.run_path(str(Path(__file__).parents[1] / "docs" / "write_api.py"))
    stored_page = namespace["PAGE_PATH"].read_text(encoding="utf-8")
    assert stored_page == namespace["format_page"](), "Run: python docs/write_api.py"
