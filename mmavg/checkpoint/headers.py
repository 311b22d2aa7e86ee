"""What a checkpoint says of itself and of its run, without its tensors."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, Sequence

from mmavg.checkpoint import layouts
from mmavg.checkpoint.format import (
    EXPORT_KEY,
    FOLDER_META,
    KEY,
    LIGHTNING_KEY,
    ROWS_KEY,
    START_KEY,
    AveragedInfo,
    Checkpoint,
    averaged_info,
    track_states,
)
from mmavg.checkpoint.reading import DamagedFileError, UntrustedFileError, read_trained
from mmavg.utils.files import check_size
from mmavg.utils.fingerprints import fingerprint
from mmavg.utils.safe_loading import history_of

_MAX_JSON_BYTES = 200 * 10**6
# All that `export` leaves of a meta.
_EXPORTED = {'dataset_meta', 'cfg', EXPORT_KEY}


@dataclass(frozen=True)
class Header:
    """What a checkpoint says of itself.

    A field has its default where the file does not tell, or cannot be opened safely.
    """

    damage: str | None = None
    info: AveragedInfo | None = None
    rows: str = ''  # Of the run record, as the file's writer put them there.
    # Only in an averaged file from before there were records: the raw score that it had to beat.
    plain_best: dict[str, Any] | None = None
    is_export: bool = False
    resumable: bool = False
    mmengine_ema: bool = False
    epoch: int | None = None
    iteration: int | None = None
    seed: int | None = None
    log: str = ''  # The time stamp of the start that saved it.
    start: str | None = None
    run_ids: tuple[str, ...] = ()  # Before there were records, each hook had one of its own.
    prefixes: tuple[str, ...] = ()
    # Of Lightning and timm, whose names need not tell it: the file's place in its run.
    stated_step: int | None = None
    validation_history: dict[str, list[float]] = field(default_factory=dict)

    @property
    def run_id(self) -> str | None:
        """The id of the run that saved it, if it has a running average."""
        return next(iter(self.run_ids), None)

    @property
    def has_position(self) -> bool:
        """Whether it tells its epoch or its iteration."""
        return (self.epoch, self.iteration) != (None, None)

    @property
    def is_result(self) -> bool:
        """Whether mmavg wrote it, so that it is no training checkpoint."""
        return self.is_export or self.info is not None or (bool(self.rows) and not self.start)


def read_header(path: Path) -> Header:
    """Read what a checkpoint says of itself. It is kept while the file stays the same."""
    return _read_header(path.absolute(), fingerprint(path))


@lru_cache(maxsize=1 << 14)
def _read_header(path: Path, content: str | None) -> Header:
    """Read a header. `content` serves only to tell a changed file in the cache."""
    if content is None:
        return Header(damage=f'{path} cannot be opened.')
    try:
        return header_of(_of_folder(path) if path.is_dir() else read_trained(path))
    except DamagedFileError as error:
        return Header(damage=str(error))
    except (AttributeError, KeyError, TypeError):  # Another tool's file, with a key of ours.
        return Header()
    except UntrustedFileError:
        return Header(resumable=True)  # Whole, as far as can be told. Its reader decides on trust.


def read_json(path: Path) -> Any:
    """Read a JSON file of a checkpoint's folder, which takes memory in proportion to its size."""
    check_size(path, _MAX_JSON_BYTES, 'Remove the older rows of its log.')
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise DamagedFileError(f'{path} is damaged ({error}).') from None


def _of_folder(folder: Path) -> Checkpoint:
    """Read the meta of a model's folder: mmavg's, or the Hugging Face Trainer's state."""
    for name in (FOLDER_META, 'trainer_state.json'):
        if (folder / name).is_file():
            content = read_json(folder / name)
            if name == FOLDER_META:
                return {'meta': content, 'state_dict': {}}
            return {'global_step': content.get('global_step')}
    return read_trained(folder) if (folder / 'meta.pt').is_file() else {}  # Lightning's shards.


def header_of(checkpoint: Checkpoint) -> Header:
    """Collect what a loaded checkpoint says of itself."""
    meta, states = checkpoint.get('meta') or {}, track_states(checkpoint)
    histories = logged_histories(checkpoint)
    return Header(
        info=averaged_info(checkpoint),
        plain_best=(meta.get(KEY) or {}).get('plain_best'),
        rows=str(meta.get(ROWS_KEY, '')),
        is_export=EXPORT_KEY in meta
        or (checkpoint.keys() == {'meta', 'state_dict'} and meta.keys() <= _EXPORTED),
        resumable='message_hub' in checkpoint,
        mmengine_ema=layouts.has_mmengine_ema(checkpoint),
        epoch=_count(meta.get('epoch')),
        iteration=_count(meta.get('iter', checkpoint.get('global_step'))),
        seed=_count(meta.get('seed')),
        log=''.join(re.findall(r'\d{8}_\d{6}$', str(meta.get('experiment_name')))),
        start=meta.get(START_KEY),
        run_ids=tuple(state.run_id for state in states.values() if state.run_id),
        prefixes=tuple(states),
        stated_step=_stated_step(checkpoint),
        validation_history={
            key[4:]: list(map(float, values))
            for key, values in histories.items()
            if key.startswith('val/') and not key.endswith('time')
        },
    )


def _stated_step(checkpoint: Checkpoint) -> int | None:
    if LIGHTNING_KEY in checkpoint:
        return _count(checkpoint.get('global_step'))
    epoch = _count(checkpoint.get('epoch')) if 'arch' in checkpoint else None
    return None if epoch is None else epoch + 1  # timm counts from 0.


def _count(value: Any) -> int | None:
    return value if isinstance(value, int) else None


def logged_histories(checkpoint: Checkpoint) -> dict[str, Sequence[float]]:
    """Return the values that MMEngine had logged for each key when it saved."""
    hub = checkpoint.get('message_hub')
    scalars = hub.get('log_scalars', {}) if isinstance(hub, dict) else {}
    return {key: values for key, each in scalars.items() if len(values := history_of(each))}
