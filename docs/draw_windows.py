"""Draws windows.svg. Each window is read off `natten.na2d` itself: the keys that get a gradient."""

from pathlib import Path
from typing import Any

import torch

import natten

SIZE, CELL, MARGIN, COLUMNS = 9, 20, 28, 3
PANEL_WIDTH, PANEL_HEIGHT = SIZE * CELL + MARGIN, SIZE * CELL + MARGIN + 30
PAPER, INK, UNSEEN, KEY, QUERY = "#ffffff", "#1f2328", "#e8ebef", "#8fbcf0", "#b3401a"

# A caption, the window's settings, and the queries to mark, which all have the same keys.
PANELS: list[tuple[str, dict[str, Any], list[tuple[int, int]]]] = [
    ("centred on the query", {"kernel_size": 3}, [(4, 4)]),
    ("slides inward at a border", {"kernel_size": 5}, [(0, 7)]),
    ("one more before than after", {"kernel_size": 4}, [(4, 4)]),
    ("every second key", {"kernel_size": 3, "dilation": 2}, [(4, 4)]),
    (
        "3 x 3 queries share a window",
        {"kernel_size": 5, "stride": 3},
        [(y, x) for y in (3, 4, 5) for x in (3, 4, 5)],
    ),
    ("no later rows", {"kernel_size": 3, "is_causal": (True, False)}, [(4, 4)]),
]


def attended_keys(settings: dict[str, Any], queries: list[tuple[int, int]]) -> torch.Tensor:
    value = torch.zeros(1, SIZE, SIZE, 1, 1, requires_grad=True)
    output = natten.na2d(value.detach(), value.detach(), value, **settings)
    (grad,) = torch.autograd.grad(torch.stack([output[0, y, x] for y, x in queries]).sum(), value)
    return grad.view(SIZE, SIZE) != 0


def draw_panel(caption: str, settings: dict[str, Any], queries: list[tuple[int, int]]) -> list[str]:
    keys = attended_keys(settings, queries)
    call = ", ".join(f"{name}={value}" for name, value in settings.items())
    shapes = [f'<text y="-20" font-weight="bold" font-size="10">{call}</text><text y="-6">{caption}</text>']
    for y in range(SIZE):
        shapes.append(
            "".join(
                f'<use href="#cell" x="{x * CELL}" y="{y * CELL}" fill="{KEY if keys[y, x] else UNSEEN}"/>'
                for x in range(SIZE)
            )
        )
    centre = CELL // 2 - 1
    dots = (
        f'<circle cx="{x * CELL + centre}" cy="{y * CELL + centre}" r="5" fill="{QUERY}"/>'
        for y, x in queries
    )
    return [*shapes, "".join(dots)]


def draw() -> str:
    width, height = COLUMNS * PANEL_WIDTH + 2 * MARGIN, len(PANELS) // COLUMNS * PANEL_HEIGHT + MARGIN
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        f'font-family="sans-serif" font-size="12" fill="{INK}">',
        "<title>The keys (blue) that a query (red dot) attends to</title>",
        f'<defs><rect id="cell" width="{CELL - 2}" height="{CELL - 2}" rx="2"/></defs>',
        f'<rect width="{width}" height="{height}" fill="{PAPER}"/>',
    ]
    for place, panel in enumerate(PANELS):
        row, column = divmod(place, COLUMNS)
        origin = f"{MARGIN + column * PANEL_WIDTH} {MARGIN + 24 + row * PANEL_HEIGHT}"
        lines += [f'<g transform="translate({origin})">', *draw_panel(*panel), "</g>"]
    return "\n".join([*lines, "</svg>", ""])


if __name__ == "__main__":
    Path(__file__).with_name("windows.svg").write_text(draw())
