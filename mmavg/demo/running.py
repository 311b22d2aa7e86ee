"""Training the demo's detector as `--average` does, and testing its best file."""

from __future__ import annotations

import io
import logging
import shlex
import shutil
import sys
from contextlib import redirect_stdout
from pathlib import Path

from mmavg.commands.report import PLOT_NAME, report
from mmavg.demo.config import demo_config
from mmavg.demo.shapes import write_dataset
from mmavg.integrations.mmengine.config import add_auto_average, build_runner
from mmavg.integrations.mmengine.loading import reading_safely
from mmavg.integrations.mmengine.torchvision_ops import use_torchvision_ops
from mmavg.utils.errors import InputError
from mmavg.workdir.checkpoints import RECORD_NAME
from mmavg.workdir.importer.logs import log_folders

_METRIC = 'coco/bbox_mAP'
_CONFIG_NAME = 'mmavg_demo.py'


def run_demo(folder: Path, epochs: int) -> None:
    config = folder / _CONFIG_NAME
    if any(folder.glob('*.pth')) and not config.is_file():
        raise InputError(f'{folder} has checkpoints of another run. Choose another --work-dir.')
    if config.is_file():  # An earlier demo.
        for earlier in (*folder.glob('*.pth'), *folder.glob(RECORD_NAME)):
            earlier.unlink()
        for log in log_folders(folder).values():
            shutil.rmtree(log)
    use_torchvision_ops()
    print(f'Drawing a data set of shapes in {folder / "data"}', flush=True)
    write_dataset(folder / 'data')
    cfg = demo_config((folder / 'data').resolve(), epochs)
    cfg.dump(str(config))
    cfg.work_dir = str(folder)
    add_auto_average(cfg)

    command = shlex.join(['mmavg', 'train', str(config), '--average', '--work-dir', str(folder)])
    print(f'Training a small RTMDet, as this does:\n  {command}', flush=True)
    progress = logging.StreamHandler(sys.stdout)
    progress.addFilter(lambda record: record.getMessage().startswith('epoch '))
    with redirect_stdout(io.StringIO()), reading_safely():  # The log file has it all.
        runner = build_runner(cfg)
        runner.logger.addHandler(progress)
        runner.train()
        result = report(folder, out=folder / PLOT_NAME)
        if (best := result.deploy) is None:
            raise InputError(f'Nothing was detected after {epochs} epochs. Raise --epochs.')
        runner.load_checkpoint(best.path)
        tested = runner.test().get(_METRIC, 0.0)

    print(f'\n{result}\nIt has the box AP {tested:.3f} on the test split. To repeat that:')
    print(f'  {shlex.join(["mmavg", "test", str(config), str(folder)])}')
    print(f'Config, log and checkpoints: {folder}')
