"""Where a kernel may keep what it builds on first use, and the locks around that."""

import contextlib
import os
import re
import tempfile
from pathlib import Path

_FOLDER = re.compile(r"__pycache__|\.(cache|cupy|nv|triton)|.*(torchinductor|torch_extensions).*")
_NO_DATA = re.compile(r"^/dev/|[./\\]lock$")
_VARIABLES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "XDG_CACHE_HOME")


def holds(path: str) -> bool:
    """A folder is no cache if the user's work lies in it too, as with XDG_CACHE_HOME=/tmp."""
    named = {Path(folder) for folder in map(os.environ.get, _VARIABLES) if folder}
    work = []
    for find in (os.getcwd, tempfile.gettempdir):
        with contextlib.suppress(OSError):  # there may be no such folder
            work.append(Path(find()))
    folders = (
        each for each in (Path(path), *Path(path).parents) if each in named or _FOLDER.fullmatch(each.name)
    )
    return bool(_NO_DATA.search(path)) or any(
        not any(place.is_relative_to(folder) for place in work) for folder in folders
    )
