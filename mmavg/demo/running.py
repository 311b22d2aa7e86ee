"""The demo: it trains a small detector once, with the hook that the README shows."""

from __future__ import annotations

import io
import logging
import shutil
import sys
from contextlib import redirect_stdout
from pathlib import Path

from mmavg.commands.report import PLOT_NAME, try_to_plot
from mmavg.commands.targets import record_of
from mmavg.demo.config import demo_config
from mmavg.demo.shapes import write_dataset
from mmavg.integrations.mmengine.config import Runner, build_runner, load_config
from mmavg.integrations.mmengine.loading import reading_safely
from mmavg.utils.errors import InputError
from mmavg.utils.patching import nothing, replaced
from mmavg.workdir.checkpoints import RECORD_NAME
from mmavg.workdir.importer.logs import log_folders
from mmavg.workdir.ranking import rank_files
from mmavg.workdir.wording import last_line, ranking_details

_DETECTOR_CONFIG = 'mmavg_demo.py'
_CHILD_CONFIG = 'ema.py'
_CHILD_TEXT = f"""\
_base_ = '{_DETECTOR_CONFIG}'
default_hooks = dict(swa=dict(type='mmavg.EMAHook'))
"""


def run_demo(folder: Path, epochs: int) -> None:
    """Draw a data set in `folder`, train on it, and print the scores and the best checkpoint."""
    _clear(folder)
    write_dataset(folder / 'data')
    demo_config((folder / 'data').resolve(), epochs).dump(str(folder / _DETECTOR_CONFIG))
    (folder / _CHILD_CONFIG).write_text(_CHILD_TEXT)
    print(f'Training {folder / _CHILD_CONFIG}, a small RTMDet, for {epochs} epochs.', flush=True)
    _train(folder)
    result = rank_files(record_of(folder))
    if result.criterion is None:
        raise InputError(f'Nothing was detected after {epochs} epochs. Raise --epochs.')
    plot = try_to_plot(result, result.criterion, folder / PLOT_NAME, is_optional=True)
    print('', *ranking_details(result), '', plot, last_line(result), sep='\n')


def _clear(folder: Path) -> None:
    """Delete what an earlier demo trained in the folder, and refuse any other run's folder."""
    if not (folder / _DETECTOR_CONFIG).is_file():
        if any(folder.glob('*.pth')):
            raise InputError(f'{folder} has checkpoints of another run. Choose another --work-dir.')
        return
    for earlier in (*folder.glob('*.pth'), *folder.glob(RECORD_NAME)):
        earlier.unlink()
    for log in log_folders(folder).values():
        shutil.rmtree(log)


def _train(folder: Path) -> None:
    """Train the child config, and print one line for each validation. The log file has the rest."""
    cfg = load_config(folder / _CHILD_CONFIG, {'work_dir': str(folder)})
    progress = logging.StreamHandler(sys.stdout)
    progress.addFilter(lambda record: record.getMessage().startswith('epoch '))
    with redirect_stdout(io.StringIO()), reading_safely():
        # The runner would write the merged config over the two lines that are to be seen.
        with replaced(Runner, 'dump_config', nothing):
            runner = build_runner(cfg)
        runner.logger.addHandler(progress)
        runner.train()
