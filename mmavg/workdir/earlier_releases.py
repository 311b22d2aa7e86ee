"""What earlier releases stored in another form, converted as it is read.

A stored field that a release lacks needs nothing here: it gets its default.
"""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any, Mapping

from mmavg.checkpoint.format import FOLDER_META
from mmavg.utils.files import is_remote
from mmavg.utils.fingerprints import fingerprint, first_part
from mmavg.workdir.checkpoints import RECORD_NAME, SET_ASIDE
from mmavg.workdir.record import RunRecord
from mmavg.workdir.rows import MMENGINE_EMA, RAW, File, Start

# In a config that 0.1 dumped: its schedule is constant already, at this fraction of the peak.
_HELD_MARK = 'lr_is_held'


def with_validation_ids(record: RunRecord) -> RunRecord:
    """Copy a record, and give each start and each score the id of its validation.

    Logs and the first records have none. There, the newest run counts as one validation, and
    each other run by its stored set-up.
    """
    old = [start for start in record.starts.values() if start.validation_id is None]
    of_newest_run = {start.run: start.old_setup or start.run for start in old[-1:]}
    ids = {}
    for start in record.starts.values():
        own = start.validation_id or of_newest_run.get(start.run)
        ids[start.id] = own or start.old_setup or start.run

    def with_id(row: Any) -> Any:
        if row.validation_id is None and row.metrics is not None:
            return replace(row, validation_id=ids.get(row.start))
        return row

    return replace(
        record,
        starts={key: replace(each, validation_id=ids[key]) for key, each in record.starts.items()},
        validations=list(map(with_id, record.validations)),
        files=list(map(with_id, record.files)),
    )


def complete_fingerprints(record: RunRecord) -> None:
    """Give the rows of files that are still there the second part of their fingerprints.

    Up to 0.2, a fingerprint had only its first.
    """
    on_disk: dict[str, str | None] = {}

    def completed(row: Any) -> Any:
        if ':' in row.fingerprint or is_remote(row.path):
            return row
        if row.path not in on_disk:
            on_disk[row.path] = fingerprint(record.locate(row))
        if first_part(on_disk[row.path]) != row.fingerprint:
            return row
        return replace(row, fingerprint=on_disk[row.path])

    record.files = list(map(completed, record.files))
    record.baselines = list(map(completed, record.baselines))
    record.evaluations = list(map(completed, record.evaluations))


def best_raw_score(
    plain_best: Mapping[str, Any], start: Start, has_mmengine_ema: bool
) -> tuple[File, Start]:
    """Convert the raw score that an averaged file from before there were records had to beat.

    Returns a row with that score, and the start with the key that the run was ranked by.
    """
    tag = MMENGINE_EMA if has_mmengine_ema else RAW
    scores = {plain_best['key']: plain_best['score']}
    row = File(start.id, start.run, tag, plain_best['step'], '', '', metrics=scores)
    return row, replace(start, key=plain_best['key'], rule=plain_best['rule'])


def constant_lr_state(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Complete the saved state of a constant learning rate with its `factor` and `peaks`.

    0.1 stored neither, since it put the fraction into the optimizer's own rate.
    """
    factor = saved.get('held') if 'peaks' in saved else 1
    return {'held': None, 'factor': factor, 'peaks': [], 'floors': {}, **saved}


def fraction_held_by_config(config: Any) -> float | None:
    """Find the fraction at which a config that 0.1 dumped holds its learning rate, if it does."""
    return float(config.get(_HELD_MARK) or 0) or None


def phase_share(scheduler_state: Mapping[str, Any]) -> float:
    """Find the share of the optimizer's rate at which a saved SWA phase peaks. 0.1 took all."""
    return scheduler_state.get('_share', 1.0)


def move_into_subfolder(record: RunRecord, subfolder: Path) -> None:
    """Move what 0.1 wrote into the Trainer's own output folder to mmavg's folder below it."""
    subfolder.mkdir(exist_ok=True)
    ours = {each.parent.name for each in record.folder.glob(f'*/{FOLDER_META}')}
    recorded = {file.path for file in record.files}
    # The record last, so that the next start completes a move that a kill has cut short.
    for name in (*(ours & recorded), SET_ASIDE, RECORD_NAME):
        if (record.folder / name).exists():
            (record.folder / name).rename(subfolder / name)
