"""Raw against averaged scores as text, with the file to deploy."""

from __future__ import annotations

import os
from typing import NamedTuple, Sequence

from mmavg.scoring.metrics import Criterion


class Standing(NamedTuple):
    name: str
    score: float | None
    step: int | None
    path: str | None


def format_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Aligned columns that are also a Markdown table."""
    cells = [[_cell(value) for value in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    cells.insert(1, ['-' * width for width in widths])
    return '\n'.join(f'| {" | ".join(map(str.ljust, row, widths))} |' for row in cells)


def _cell(value: object) -> str:
    if value is None:
        return '-'
    return f'{value:.4f}' if isinstance(value, float) else str(value)


def format_standings(standings: Sequence[Standing], criterion: Criterion | None, unit: str) -> str:
    header = ['Weights', f'Best {criterion.key}' if criterion else 'Score', unit.title(), 'File']
    rows = [(*row[:3], os.path.basename(row.path) if row.path else 'not kept') for row in standings]
    return f'{format_table(header, rows)}\n{_advice(standings, criterion)}'


def _advice(standings: Sequence[Standing], criterion: Criterion | None) -> str:
    scored = [row for row in standings if row.score is not None]
    if criterion is None or not scored:
        paths = ', '.join(row.path for row in standings if row.path)
        return f'No scores to compare. Test before deploying: {paths}' if paths else 'No file.'
    ranked = sorted(scored, key=lambda row: criterion.merit(row.score), reverse=True)
    kept = next((row for row in ranked if row.path), None)
    advice = f'Deploy: {kept.path}' if kept else 'No scored file was kept.'
    if kept is ranked[0]:
        return advice
    return (
        f'The best score is that of {ranked[0].name}, whose file was not kept; save_best keeps '
        f'it.\n{advice}'
    )
