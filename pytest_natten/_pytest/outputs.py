"""The report files of a run. None replaces a file that is not an earlier report of its own kind."""

from pathlib import Path

import pytest

from pytest_natten._model.findings import Findings
from pytest_natten._pytest import options
from pytest_natten._reports import github, html, json_report, step_summary
from pytest_natten._util.files import is_stream, write_atomically

# By option. Each module has `render(findings)` and `recognises(path)`.
_WRITERS = {"json": json_report, "html": html}


def _objection(name: str, path: Path) -> str | None:
    if is_stream(path):
        return None
    if path.is_dir() or any(parent.is_file() for parent in path.parents):
        return f"{path} cannot be a file"
    try:
        # pytest reads `--natten-json test_x.py` as the option's value.
        if path.suffix == ".py" or (
            path.exists() and path.stat().st_size and not _WRITERS[name].recognises(path)
        ):
            return f"{path} is not an earlier {name.upper()} report. Give the name of the file to write"
    except OSError as error:
        return f"{path} cannot be read: {error.strerror}"
    return None


def chosen(config: pytest.Config) -> dict[str, Path]:
    paths = {name: path for name in _WRITERS if (path := options.path(config, name))}
    baseline, junit = options.path(config, "baseline"), config.getoption("xmlpath", None)
    others = {"--junitxml": config.invocation_params.dir / junit} if junit else {}
    for name, path in ({"baseline": baseline} | paths if baseline else paths).items():
        if name in _WRITERS and (objection := _objection(name, path)):
            raise pytest.UsageError(f"{options.label(name)}: {objection}")
        for option, other in others.items():
            if not is_stream(path) and other.resolve() == path.resolve():
                raise pytest.UsageError(f"{options.label(name)} and {option} name the same file, {path}")
        others[f"--natten-{name}"] = path
    return paths


def write(paths: dict[str, Path], findings: Findings) -> None:
    """A report that cannot be written is a problem of the run, and the others are still written."""
    for name, path in paths.items():
        try:
            if objection := _objection(name, path):  # the suite may have put a file there
                raise OSError(objection)
            write_atomically(path, _WRITERS[name].render(findings))
        except OSError as error:
            findings.problems.append(f"{path} was not written: {error}")
        else:
            findings.written.append(path)
    try:
        if summary := github.has_step_summary() and step_summary.render(findings):
            github.append_step_summary(summary)
    except OSError as error:
        findings.problems.append(f"the GitHub step summary was not written: {error}")
