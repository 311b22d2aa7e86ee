"""The study's runs: their configs, and training and scoring one of them."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from mmengine.config import Config

from mmavg import Uniform, load_config
from mmavg.cli import main
from mmavg.files import atomic_write
from mmavg.offline.average import average_files
from mmavg.offline.offline_scorer import open_scorer, refreshed, score_quietly
from mmavg.offline.report import Report
from mmavg.record.verdict import name_of

CONFIGS = Path(__file__).resolve().parents[2] / 'configs/bccd'
DETECTORS = {'RTMDet': 'rtmdet_micro.py', 'FCOS': 'fcos_r18.py'}
METRIC = 'coco/bbox_mAP'
SCORES_NAME = 'scores.json'
WIDTHS = (0.01, 0.02, 0.05, 0.1, 0.2)
_CYCLES = 8
_FLAGS = {'cyclic': ['--swa', str(_CYCLES)], 'constant': ['--hold-lr']}


@dataclass(frozen=True)
class Run:
    detector: str
    epochs: int
    schedule: str
    regime: str = ''  # A run with a regime is also watched by the fixed settings.


RUNS = {
    'rtmdet_stock': Run('RTMDet', 24, 'stock', 'Cosine decay'),
    'rtmdet_constant': Run('RTMDet', 24, 'constant', 'Constant rate'),
    'rtmdet_short': Run('RTMDet', 12, 'stock', 'Short run'),
    'rtmdet_cyclic': Run('RTMDet', 24, 'cyclic', 'Cyclic phase'),
    'fcos_stock': Run('FCOS', 12, 'stock', 'FCOS fine-tune'),
    'rtmdet_cooldown': Run('RTMDet', 24, 'cooldown'),
    'rtmdet_partial': Run('RTMDet', 24, 'partial'),
    'fcos_constant': Run('FCOS', 12, 'constant'),
    'fcos_cooldown': Run('FCOS', 12, 'cooldown'),
    'fcos_partial': Run('FCOS', 12, 'partial'),
}


@dataclass(frozen=True)
class Scores:
    """Box AP on the test split, except for `verdict_val`."""

    raw: float
    verdict: float
    verdict_val: float
    choice: str
    fixed: dict[str, float]


def fetch_backbone(path: Path) -> None:
    if not path.is_file():
        from huggingface_hub import hf_hub_download
        from safetensors.torch import load_file

        weights = load_file(hf_hub_download('timm/resnet18.a1_in1k', 'model.safetensors'))
        with atomic_write(path) as stream:
            torch.save(weights, stream)


def _config(run: Run, seed: int) -> Config:
    overrides = {
        'train_cfg.max_epochs': run.epochs - _CYCLES * (run.schedule == 'cyclic'),
        'train_cfg.val_begin': run.epochs,
        'default_hooks.checkpoint.interval': run.epochs,
        'randomness.seed': seed,
    }
    cfg = load_config(CONFIGS / DETECTORS[run.detector], overrides)
    if run.detector == 'FCOS':
        cfg.optim_wrapper.optimizer.fused = True  # A quarter faster on a CPU.
    last_sixth = dict(start_factor=1.0, end_factor=0.1, begin=run.epochs - run.epochs // 6)
    decays = {
        'partial': [dict(type='CosineAnnealingLR', eta_min_ratio=0.3, begin=1)],
        'cooldown': [dict(type='LinearLR', **last_sixth)],
    }
    if run.schedule in decays:
        decay = [dict(each, convert_to_iter_based=True) for each in decays[run.schedule]]
        cfg.param_scheduler = [cfg.param_scheduler[0], *decay]
    fixed = [
        *(dict(type='mmavg.EMAHook', prefix=f'ema{w}_', sigma_rel=w) for w in WIDTHS),
        dict(type='mmavg.SWAHook', prefix='mean_', begin=run.epochs * 3 // 4),
        dict(type='mmavg.LAWAHook', prefix='lawa_', k=3),
    ]
    # They are not validated, so they never enter the verdict.
    cfg.custom_hooks = [dict(h, mode='state_dict', eval_hook=None) for h in fixed if run.regime]
    return cfg


def train_and_score(run: Run, seed: int, folder: Path) -> None:
    import faster_coco_eval

    faster_coco_eval.init_as_pycocotools()  # The same figures, in a third of a pass's time.
    cfg, config = _config(run, seed), folder / 'config.py'
    cfg.dump(str(config))
    phase = run.schedule == 'cyclic'
    flags = _FLAGS.get(run.schedule, [])
    if main(['train', str(config), '--work-dir', str(folder), '--resume', '--average', *flags]):
        raise SystemExit(1)
    report = Report.of(folder)
    best = report.verdict.deploy
    assert best is not None and best.metrics is not None
    with open_scorer(cfg) as scorer:

        def tested(name: str, update_bn: int = 0) -> float:
            average = average_files([folder / name], Uniform())
            average = refreshed(scorer, average, update_bn) if update_bn else average
            return 100 * score_quietly(scorer, average.weights, 'test').get(METRIC, 0)

        prefixes = {f'EMA {w}': f'ema{w}_' for w in WIDTHS}
        prefixes.update({'LAWA 3': 'lawa_', 'SWA': 'swa_phase_' if phase else 'mean_'})
        names = {title: f'{p}model_{run.epochs}.pth' for title, p in prefixes.items() if run.regime}
        fixed = {title: tested(name) for title, name in names.items()}
        if names and run.detector == 'RTMDet':
            fixed['SWA + BN'] = tested(names['SWA'], update_bn=26)
        raw, verdict = tested(f'epoch_{run.epochs}.pth'), tested(best.path)
    scores = Scores(raw, verdict, 100 * best.metrics[METRIC], name_of(best), fixed)
    with atomic_write(folder / SCORES_NAME) as stream:
        stream.write(json.dumps(vars(scores), indent=1).encode())
