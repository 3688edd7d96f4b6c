"""The options. Each `--natten-x` flag has the ini key `natten_x`, and the flag wins."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import pytest

T = TypeVar("T")


class Option(NamedTuple):
    kind: Literal["switch", "value", "list"]
    metavar: str
    help: str
    # An empty flag, as an unset CI variable gives, would turn something off. Other empty flags are ignored.
    needs_value: bool = False
    adds_to_ini: bool = False  # no flag may lift a protection; other flags replace the ini value


OPTIONS = {
    "ops": Option("list", "NAMESPACE", "record the suite's calls to these ops, and check them", True),
    "functions": Option("list", "PACKAGE", "the same for its autograd.Functions and Triton launchers", True),
    "replay": Option("list", "OP", "check this recorded op although it may act outside its tensors"),
    "no-replay": Option(
        "list", "OP", "never call this recorded op again; adds to the ini", True, adds_to_ini=True
    ),
    "checks": Option("list", "NAME", "run these checks or families; 'default' and 'all' are names too"),
    "skip": Option("list", "NAME", "leave out these checks or families"),
    "require": Option("list", "NAME", "fail unless these checks or families run", True),
    "expected-failures": Option("list", "'OP CHECK REASON'", "a known failure; adds to those of the ini"),
    "devices": Option("list", "DEVICE", "devices under test (default: cpu, and any accelerator)", True),
    "dtypes": Option("list", "DTYPE", "values of op_dtype (default: float32, bfloat16, float16, float64)"),
    "examples": Option("value", "N", "random combinations of variations for each sample (default: 16)"),
    "seed": Option("value", "N", "seed of the samples and their variations (default: 0)"),
    "timeout": Option("value", "SECONDS", "time for one check, five times that if it compiles (default: 60)"),
    "memory-limit": Option("value", "MIB", "memory that one check may take (default: 4096)"),
    "isolation": Option("value", "HOW", "auto, fork, spawn or none: the process in which checks run"),
    "triton": Option("value", "HOW", "auto, interpret or native: how Triton kernels run (default: auto)"),
    "triton-targets": Option("list", "GPU", "compile Triton launches for sm_80, sm_90, sm_100 or gfx942"),
    "repro-dir": Option("value", "DIR", "where scripts that reproduce failures go (default: .natten/repro)"),
    "impl": Option("value", "MODULE", "what pytest_natten.suite tests (default: natten)", True),
    "list-checks": Option("switch", "", "list the checks and exit"),
    "graph-breaks": Option("switch", "", "fail the run on a graph break in any torch.compile"),
    "baseline": Option(
        "value", "FILE", "allow the op failures and graph breaks in FILE, and no others", True
    ),
    "update-baseline": Option("switch", "", "record this run's op failures and graph breaks in the baseline"),
    "max-recompiles": Option("value", "N", "also fail if one test recompiles a function over N times", True),
    "accept": Option("switch", "", "rewrite inline expectations, like EXPECTTEST_ACCEPT=1"),
    "json": Option("value", "FILE", "write the results as JSON", True),
    "html": Option("value", "FILE", "write a self-contained HTML report", True),
}
TRUE = ("true", "t", "yes", "y", "on", "1")
FALSE = ("false", "f", "no", "n", "off", "0")
_PLUGIN_NAMES = {"natten", "pytest_natten.plugin"}


def key(name: str) -> str:
    return "natten_" + name.replace("-", "_")


def label(name: str) -> str:
    return f"--natten-{name} ({key(name)})"


def declare(parser: pytest.Parser) -> None:
    group = parser.getgroup("natten", "checks, gates and meters for PyTorch custom ops")
    for name, option in OPTIONS.items():
        flag: dict[str, Any] = {"action": "append", "metavar": option.metavar}
        if option.kind == "switch":
            flag = {"action": "append_const", "const": "true"}
        group.addoption(f"--natten-{name}", dest=key(name), default=None, help=option.help, **flag)
        ini_type: Any = "linelist" if option.kind == "list" else "string"
        parser.addini(key(name), option.help, type=ini_type)


def file_settings(config: pytest.Config) -> dict[str, Any]:
    """Every key of the settings file, known or not, with its value as it was written."""
    stored = config._inicfg if hasattr(config, "_inicfg") else config.inicfg
    return {name: getattr(entry, "value", entry) for name, entry in stored.items()}


def unquoted(text: str) -> str:
    quoted = re.fullmatch(r"""(["'])(.*)\1,?""", text.strip())
    return quoted[2].strip() if quoted else text.strip()


def flag_lines(config: pytest.Config, name: str) -> list[str]:
    # Until the first conftest.py has loaded, flags are in `known_args_namespace` alone.
    given = config.getoption(key(name), None) or getattr(config.known_args_namespace, key(name), None) or []
    if OPTIONS[name].needs_value and not all(text.strip(" ,\t\r\n'\"") for text in given):
        raise pytest.UsageError(f"{label(name)} is empty: is a variable of the command unset?")
    return [line.strip() for text in given for line in text.splitlines() if line.strip()]


def ini_lines(config: pytest.Config, name: str) -> list[str]:
    try:
        given = config.getini(key(name))
    except (TypeError, pytest.UsageError):  # pytest holds TOML's own numbers and booleans to be no text
        given = file_settings(config)[key(name)]
    texts = map(str, given if isinstance(given, list) else [given])
    return [line.strip() for text in texts for line in text.splitlines() if line.strip()]


def _lines(config: pytest.Config, name: str) -> list[str]:
    """An ini file has no quotes and no trailing comments, but people write both."""
    flags = flag_lines(config, name)
    if flags and not OPTIONS[name].adds_to_ini:
        return flags if OPTIONS[name].kind == "list" else flags[-1:]
    bare = (
        re.sub(r"""^("[^"]*"|'[^']*')?(.*?)(?:^|\s)[#;].*""", r"\1\2", t) for t in ini_lines(config, name)
    )
    return [text for text in map(unquoted, bare) if text] + flags


def names(config: pytest.Config, name: str) -> list[str]:
    return list(dict.fromkeys(re.findall(r"""[^\s,\[\]"']+""", " ".join(_lines(config, name)))))


def value(config: pytest.Config, name: str, parse: Callable[[str], T]) -> T | None:
    """The parsed value, or None if it is not set. A ValueError from `parse` is a usage error."""
    given = _lines(config, name)
    try:
        if len(given) > 1:
            raise ValueError("it takes one value")
        return parse(given[0]) if given else None
    except ValueError as error:
        raise pytest.UsageError(f"{label(name)} cannot be {' '.join(given)!r}: {error}") from None


def _truth(text: str) -> bool:
    if text.lower() not in (*TRUE, *FALSE):
        raise ValueError("it must be true or false")
    return text.lower() in TRUE


def switch(config: pytest.Config, name: str) -> bool:
    return bool(value(config, name, _truth))


def path(config: pytest.Config, name: str) -> Path | None:
    """A flag is relative to where pytest was started, an ini value to the ini file."""
    given = value(config, name, lambda text: Path(text).expanduser())
    if given is None:
        return None
    if not flag_lines(config, name) and config.inipath is not None:
        return config.inipath.parent / given
    return config.invocation_params.dir / given


def is_set(config: pytest.Config, name: str) -> bool:
    return switch(config, name) if OPTIONS[name].kind == "switch" else bool(_lines(config, name))


def records(config: pytest.Config) -> bool:
    return is_set(config, "ops") or is_set(config, "functions")


def only_collects(config: pytest.Config) -> bool:
    return any(config.getoption(name, None) for name in ("collectonly", "setuponly", "setupplan"))


def plugin_is_wanted(config: pytest.Config) -> bool:
    """The run names the plugin or one of its options. Otherwise it is loaded only because it is installed."""
    named = [*config.getoption("plugins", ()), *os.environ.get("PYTEST_PLUGINS", "").split(",")]
    for plugin in config.pluginmanager.get_plugins():
        listed = getattr(plugin, "pytest_plugins", None) or ()
        named += listed.split(",") if isinstance(listed, str) else listed
    return bool(_PLUGIN_NAMES.intersection(named)) or any(is_set(config, name) for name in OPTIONS)
