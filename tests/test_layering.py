"""The rules of what may import what."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def names_in(path):
    """Every imported module or member, and every dotted name."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


@pytest.mark.parametrize(
    ("package", "forbidden", "exempt"),
    [
        ("natten", r"pytest", "^$"),
        ("natten", r"torch(\.\w+)*\._(?!_|check\b)", "_torch_private"),
        ("pytest_natten", r"natten\b", "suite"),
        # The helpers are text for repro scripts, which have torch alone.
        ("pytest_natten", r"torch(\.\w+)*\._(?!_|check\b)", "_torch_private|repro_helpers"),
        ("pytest_natten/checks", r"_?pytest\b", "^$"),
        ("pytest_natten/_engine", r"_?pytest\b", "^$"),
    ],
)
def test_no_forbidden_name(package, forbidden, exempt):
    files = [
        path for path in (ROOT / package).rglob("*.py") if not re.search(exempt, str(path.relative_to(ROOT)))
    ]
    assert files
    assert not [(path.name, name) for path in files for name in names_in(path) if re.match(forbidden, name)]


def test_the_kernels_include_no_torch_header():
    sources = [path.read_text() for path in (ROOT / "csrc").rglob("*") if path.is_file()]
    assert sources and not [
        text for text in sources if re.search(r"#\s*include\s*[<\"](torch|ATen|c10|Python)", text)
    ]
