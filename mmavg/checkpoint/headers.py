"""What a checkpoint says of itself and of its run, without its tensors."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Sequence

from mmengine.logging import HistoryBuffer

from mmavg.checkpoint import layouts
from mmavg.checkpoint.format import (
    START_KEY,
    AveragedInfo,
    Checkpoint,
    averaged_info,
    track_states,
)
from mmavg.checkpoint.reading import DamagedFileError, UntrustedFileError, read_checkpoint
from mmavg.files import fingerprint

_HISTORY_LIMIT = HistoryBuffer().max_length


@dataclass(frozen=True)
class Header:
    """A field has its default where the file does not tell, or cannot be opened safely."""

    damage: str | None = None
    info: AveragedInfo | None = None
    resumable: bool = False
    stock_ema: bool = False
    epoch: int | None = None
    iteration: int | None = None
    seed: int | None = None
    saved_at: str = ''
    log: str = ''  # The name of the log folder of the start that saved it.
    start: str | None = None
    run_ids: tuple[str, ...] = ()  # Before there were records, each hook had one of its own.
    prefixes: tuple[str, ...] = ()
    # How many iterations were timed, and the last one's duration, which no other run shares.
    last_timing: tuple[int, float] | None = None
    validation_history: dict[str, list[float]] = field(default_factory=dict)

    @property
    def run_id(self) -> str | None:
        return next(iter(self.run_ids), None)


def read_header(path: Path) -> Header:
    return _read_header(path.absolute(), fingerprint(path))


@lru_cache(maxsize=1 << 14)
def _read_header(path: Path, content: str | None) -> Header:
    if content is None:
        return Header(damage=f'{path} cannot be opened.')
    try:
        return header_of(read_checkpoint(path, lazy=True))
    except DamagedFileError as error:
        return Header(damage=str(error))
    except (AttributeError, KeyError, TypeError):  # Another tool's file, with a key of ours.
        return Header()
    except UntrustedFileError:
        return Header(resumable=True)  # Whole, as far as can be told. Its reader decides on trust.


def header_of(checkpoint: Checkpoint) -> Header:
    meta, states = checkpoint.get('meta') or {}, track_states(checkpoint)
    histories = _histories(checkpoint)
    timings = histories.get('train/time', ())
    return Header(
        info=averaged_info(checkpoint),
        resumable='message_hub' in checkpoint,
        stock_ema=layouts.has_stock_ema(checkpoint),
        epoch=meta.get('epoch'),
        iteration=meta.get('iter'),
        seed=meta.get('seed'),
        saved_at=str(meta.get('time', '')),
        log=''.join(re.findall(r'\d{8}_\d{6}$', str(meta.get('experiment_name')))),
        start=meta.get(START_KEY),
        run_ids=tuple(state.run_id for state in states.values() if state.run_id),
        prefixes=tuple(states),
        last_timing=(len(timings), float(timings[-1])) if len(timings) else None,
        validation_history={
            key[4:]: list(map(float, values))
            for key, values in histories.items()
            if key.startswith('val/') and not key.endswith('time')
        },
    )


def _histories(checkpoint: Checkpoint) -> dict[str, Sequence[float]]:
    hub = checkpoint.get('message_hub')
    scalars = hub.get('log_scalars', {}) if isinstance(hub, dict) else {}
    return {key: each.data[0] for key, each in scalars.items() if isinstance(each, HistoryBuffer)}


def ancestors(newest: Path, paths: Sequence[Path]) -> list[Path]:
    """Those of `paths` that lie on the way to `newest`, as far as the files tell."""
    latest = read_header(newest)
    timings: Sequence[float] = ()
    if latest.last_timing is not None:
        timings = _histories(read_checkpoint(newest, lazy=True))['train/time']

    def leads_there(header: Header) -> bool:
        if header.last_timing is not None and 0 < len(timings) < _HISTORY_LIMIT:
            count, duration = header.last_timing
            return count <= len(timings) and timings[count - 1] == duration
        is_later = (header.iteration or 0, header.epoch or 0) > (
            latest.iteration or 0,
            latest.epoch or 0,
        )
        other_seed = None not in (header.seed, latest.seed) and header.seed != latest.seed
        return not (other_seed or (is_later and header.saved_at and latest.saved_at))

    return [path for path in paths if leads_there(read_header(path))]
