"""Refuses settings that pytest would drop in silence, and with them the checks that they turn on."""

import difflib
import os
import re
from itertools import pairwise
from pathlib import Path

import pytest

from pytest_natten._pytest import options

_KEYS = [options.key(name) for name in options.OPTIONS]
_ASSIGNMENT = re.compile(r"""(?m)^[^\S\n]*["']?(natten[-_][\w-]+)["']?[^\S\n]*[=:]""")
_OWN_SECTION = re.compile(r"(?m)^\[((?:tool[.:])?(?:pytest[-_.])?natten)\]")
_SETTINGS_FILES = (
    *("pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini"),
    *("pyproject.toml", "tox.ini", "setup.cfg"),
)


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError:
        return ""


def _meant(written: str, likeness: float) -> str | None:
    spelled = re.sub(r"[\W_]+", "_", written.lower()).strip("_")
    return next(iter(difflib.get_close_matches(spelled, _KEYS, 1, likeness)), None)


def _keys_in(path: Path) -> list[str]:
    return [written for written in _ASSIGNMENT.findall(_text(path)) if _meant(written, 0.9)]


def _refuse_misspelt_keys(config: pytest.Config) -> None:
    for written in options.file_settings(config):
        close = _meant(written, 0.5 if re.match(r"(?i)[\W_]*natten", written) else 0.85)
        if close and written not in config._parser._inidict:  # another plugin may own it
            raise pytest.UsageError(f"there is no setting {written!r}. Did you mean {close}?")


def _refuse_unread_keys(config: pytest.Config) -> None:
    """An indented key continues the value above it, and one in another section is not pytest's."""
    read = options.file_settings(config)
    files = [config.inipath] if config.inipath else []
    if not config.getoption("inifilename"):
        # A settings file beside the tests displaces the one where pytest was started.
        start = [] if read.keys() & _KEYS else [config.invocation_params.dir]
        files += [folder / name for folder in (config.rootpath, *start) for name in _SETTINGS_FILES]
    for path in dict.fromkeys(files):
        if section := _OWN_SECTION.search(_text(path)):
            raise pytest.UsageError(
                f"nothing reads [{section[1]}] in {path}: put natten_ops and the like in pytest's section"
            )
        if lost := [key for key in _keys_in(path) if key not in read]:
            cause = f"it read {config.inipath} instead"
            if config.inipath in (path, None):
                cause = "the key must start its line, in the section of pytest's settings"
            raise pytest.UsageError(f"pytest did not read {lost[0]} in {path}: {cause}")


def _refuse_empty_keys(config: pytest.Config) -> None:
    """`-o natten_ops=` is the way to turn a key off."""
    overridden = {text.partition("=")[0] for text in config.getoption("override_ini") or ()}
    written = options.file_settings(config)
    for name, option in options.OPTIONS.items():
        key = options.key(name)
        is_written = written.get(key, []) != [] and key not in overridden  # TOML's [] is meant
        if is_written and (option.needs_value or option.kind == "switch") and not options.names(config, name):
            raise pytest.UsageError(f"{key} is empty in {config.inipath}: give it a value, or remove it")


def _refuse_displaced_file(config: pytest.Config) -> None:
    """pytest looks for its settings before it knows our options, and takes their values for test paths.

    So `--natten-html /elsewhere/report.html`, once that file exists, drops the project's settings.
    """
    if config.args_source == config.ArgsSource.ARGS or config.getoption("inifilename"):
        return
    start = config.invocation_params.dir
    for flag, value in pairwise(map(str, config.invocation_params.args)):
        if flag.startswith("--natten-") and "=" not in flag and os.path.exists(value):
            for folder in (start, *start.parents):
                if config.inipath is not None and config.inipath.parent == folder:
                    return
                if path := next(filter(_keys_in, (folder / name for name in _SETTINGS_FILES)), None):
                    raise pytest.UsageError(
                        f"pytest took {value} for a test path and did not read {path}: write {flag}={value}"
                    )


def refuse(config: pytest.Config) -> None:
    _refuse_displaced_file(config)
    _refuse_misspelt_keys(config)
    _refuse_unread_keys(config)
    _refuse_empty_keys(config)
    for name in options.OPTIONS:
        options.is_set(config, name)  # raises on an empty flag, and on a switch that is neither on nor off
