"""Turns the options of the checks into settings, and refuses those that cannot work."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_natten._baseline import lines
from pytest_natten._model.settings import Settings
from pytest_natten._pytest import channel, options

if TYPE_CHECKING:
    import torch

_SETTINGS = pytest.StashKey[Settings]()
_PARSERS = {
    "examples": int,
    "seed": int,
    "timeout": float,
    "memory-limit": float,
    "isolation": str,
    "triton": str,
}
_NARROWING = {
    "keyword": r"-[qsvx]*k",
    "markexpr": r"-[qsvx]*m",
    "deselect": "--deselect",
    "lf": "--lf|--last-failed",
    "stepwise": "--sw|--stepwise",
}


def settings(config: pytest.Config) -> Settings:
    if _SETTINGS not in config.stash:
        chosen = Settings(
            repro_dir=options.path(config, "repro-dir") or config.rootpath / ".natten" / "repro"
        )
        for name, parse in _PARSERS.items():

            def applied(text: str, name: str = name, parse: Any = parse, so_far: Any = chosen) -> Settings:
                return replace(so_far, **{name.replace("-", "_"): parse(text)})

            chosen = options.value(config, name, applied) or chosen
        try:
            chosen = replace(chosen, triton_targets=tuple(options.names(config, "triton-targets")))
        except ValueError as error:
            raise pytest.UsageError(f"{options.label('triton-targets')}: {error}") from None
        config.stash[_SETTINGS] = chosen
    return config.stash[_SETTINGS]


def devices(config: pytest.Config) -> list[torch.device]:
    import torch

    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    names = options.names(config, "devices") or ["cpu", *([accelerator.type] if accelerator else [])]
    for name in names:
        kind, _, index = name.partition(":")
        exists = (
            accelerator
            and kind == accelerator.type
            and (not index or (index.isdigit() and int(index) < torch.accelerator.device_count()))
        )
        if name != "cpu" and not exists:
            here = "cpu" + (f" and {accelerator.type}" if accelerator else " only")
            raise pytest.UsageError(
                f"{options.label('devices')}: there is no device {name!r}; this machine has {here}"
            )
    return [torch.device(name) for name in names]


def dtypes(config: pytest.Config) -> list[torch.dtype]:
    import torch

    names = options.names(config, "dtypes") or ["float32", "bfloat16", "float16", "float64"]
    found: list[Any] = [getattr(torch, name.removeprefix("torch."), None) for name in names]
    for name, dtype in zip(names, found, strict=True):
        if not isinstance(dtype, torch.dtype):
            raise pytest.UsageError(
                f"{options.label('dtypes')}: {name!r} is not a torch dtype, such as float32 or bfloat16"
            )
    return found


def known_failures(config: pytest.Config) -> list[lines.KnownFailure]:
    name = "expected-failures"
    given = map(options.unquoted, [*options.ini_lines(config, name), *options.flag_lines(config, name)])
    try:
        return [known for line in given for known in lines.parse(line)]
    except ValueError as error:
        raise pytest.UsageError(f"{options.label(name)}: {error}") from None


def _test_files(config: pytest.Config, start: Path) -> Iterator[Path]:
    for folder, inner, files in os.walk(start):
        patterns = ["*"] if "pyvenv.cfg" in files else config.getini("norecursedirs")
        inner[:] = [name for name in inner if not any(fnmatch(name, pattern) for pattern in patterns)]
        paths = (Path(folder, name) for name in files)
        yield from (path for path in paths if any(map(path.match, config.getini("python_files"))))


def is_narrowed(config: pytest.Config, by_hand: bool = False) -> bool:
    """A part of the suite was chosen. With `by_hand`, what `addopts` always leaves out does not count."""
    typed = [str(argument) for argument in config.invocation_params.args]
    for option, flag in _NARROWING.items():
        if config.getoption(option, None) and (not by_hand or any(re.match(flag, each) for each in typed)):
            return True
    if config.args_source != config.ArgsSource.ARGS or (by_hand and set(config.args).isdisjoint(typed)):
        return False
    given = [(config.invocation_params.dir / argument).resolve() for argument in config.args]

    ignored = [Path(each).resolve() for each in config.getoption("ignore") or ()]

    def is_given(part: Path) -> bool:
        return any(map(part.is_relative_to, given + ignored))

    # A folder that holds every test file is the whole suite.
    folders = [path for path in given if path.is_dir()]
    whole = [Path(config.rootpath, part).resolve() for part in config.getini("testpaths") or ["."]]
    return not all(
        is_given(part) or (folders and part.is_dir() and all(map(is_given, _test_files(config, part))))
        for part in whole
    )


def validate(config: pytest.Config) -> None:
    """What needs no torch, and so can be refused at once."""
    settings(config)
    known_failures(config)


def _checks_named(option: str, name: str) -> list[str]:
    from pytest_natten._checks import registry

    select = registry.required if option == "require" else registry.named
    try:
        return [check.name for check in select([name])]
    except ValueError as error:
        raise pytest.UsageError(f"{options.label(option)}: {error}") from None


class LateValidation:
    """The project's own checks are registered once its tests are collected, and only where they run."""

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        config = session.config
        try:
            self._validate(config)
        except pytest.UsageError as error:
            channel.send(config, "problem", str(error))  # not every xdist passes a worker's usage error on
            raise

    @staticmethod
    def _validate(config: pytest.Config) -> None:
        for option, read in (("devices", devices), ("dtypes", dtypes)):
            if options.is_set(config, option):
                read(config)
        named = {
            option: {name: _checks_named(option, name) for name in options.names(config, option)}
            for option in ("checks", "require", "skip")
        }
        for known in known_failures(config):
            if not all(map(known.names_check, _checks_named("expected-failures", known.check))):
                raise pytest.UsageError(
                    f"{options.label('expected-failures')}: name checks or families, not {known.check!r}"
                )
        if named["require"]:
            left_out = [check for checks in named["skip"].values() for check in checks]
            channel.send(config, "required", {"names": named["require"], "left_out": left_out})


def _dotted(op: str) -> str:
    return re.sub(":+", ".", op).removeprefix("torch.ops.").removesuffix(".default")


def spells(pattern: str, op: str) -> bool:
    """As reports or as Python spell it, with or without its namespace. An op stands for its overloads."""
    forms = _dotted(op), op.rpartition(":")[2]
    return any(lines.matches(_dotted(pattern) + end, form) for form in forms for end in ("", ".*"))


def names_op(config: pytest.Config, option: str, op: str) -> bool:
    return any(spells(pattern, op) for pattern in options.names(config, option))
