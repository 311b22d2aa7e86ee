"""What a search leaves: its winner, and all scores, from which it goes on after an interruption."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Mapping

from mmavg.checkpoint.format import write_weights
from mmavg.checkpoint.headers import read_header
from mmavg.checkpoint.work_dir import SEARCH_PREFIX, best_name
from mmavg.files import atomic_write
from mmavg.offline.average import Average
from mmavg.record.keeper import Keeper
from mmavg.record.metrics import Criterion, Metrics
from mmavg.version import FORMAT, check_format

BEST_NAME, JSON_NAME, PLOT_NAME = best_name(SEARCH_PREFIX), 'swa_search.json', 'swa_search.png'


def earlier_scores(out_dir: Path) -> dict[str, Metrics]:
    path = out_dir / JSON_NAME
    try:
        earlier = json.loads(path.read_text(encoding='utf-8-sig'))
    except (FileNotFoundError, ValueError):
        return {}
    check_format(earlier.get('format'), str(path))
    return earlier['cache']


def write_scores(out_dir: Path, content: Mapping[str, object]) -> None:
    with atomic_write(out_dir / JSON_NAME) as stream:
        stream.write(json.dumps({'format': FORMAT, **content}, indent=1).encode())


def write_winner(out_dir: Path, winner: Average, criterion: Criterion) -> Path:
    """An earlier winner is replaced only by one of the same run that is as good."""
    path = out_dir / BEST_NAME
    if path.is_file():
        old, new = read_header(path).info, winner.info
        is_same_run = old is not None and old.run_id in (None, new.run_id)
        if not (
            old and is_same_run and criterion.merit(new.metrics) >= criterion.merit(old.metrics)
        ):
            keeper = Keeper(out_dir, store_imported=False)
            keeper.set_aside(path)
    write_weights(winner.as_checkpoint(), path)
    return path
