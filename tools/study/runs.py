"""One run of the study: its config, its training and its scores."""

from __future__ import annotations

import json
from contextlib import ExitStack
from pathlib import Path
from typing import Dict
from unittest import mock

import torch
from mmengine.config import Config
from mmengine.runner import Runner

from mmavg import build_runner, load_config
from mmavg.averaging.batchnorm import refresh_batchnorm, training_batchnorms
from mmavg.checkpoint.reading import read_checkpoint
from mmavg.cli import main
from mmavg.utils.files import atomic_write
from mmavg.workdir.importer import load_record
from mmavg.workdir.ranking import rank_files
from study.results import DATA, DETECTORS, SNOO, TUNING_SEED, Result, Run

CONFIGS = Path(__file__).resolve().parents[2] / 'configs/bccd'
METRIC = 'coco/bbox_mAP'
Tensors = Dict[str, torch.Tensor]


def fetch_backbone(path: Path) -> None:
    if not path.is_file():
        from huggingface_hub import hf_hub_download
        from safetensors.torch import load_file

        weights = load_file(hf_hub_download('timm/resnet18.a1_in1k', 'model.safetensors'))
        with atomic_write(path) as stream:
            torch.save(weights, stream)


def example_config(run: Run, data: Path) -> Config:
    """The example detector on that data, with the run's seed and peak learning rate."""
    (classes, scale), root = DATA[run.data], data / run.data
    overrides = {
        'train_cfg.max_epochs': run.epochs,
        'default_hooks.checkpoint.interval': run.epochs,
        'randomness.seed': run.seed,
        'model.bbox_head.num_classes': len(classes),
        'optim_wrapper.optimizer.lr': run.rate,
    }
    cfg = load_config(CONFIGS / DETECTORS[run.detector][0], overrides)
    for split in ('train', 'val', 'test'):
        dataset = cfg[f'{split}_dataloader'].dataset
        dataset.update(data_root=str(root), metainfo=dict(classes=classes))
        next(each for each in dataset.pipeline if each.type == 'Resize').scale = scale
        if split != 'train':
            cfg[f'{split}_evaluator'].ann_file = str(root / f'{split}.json')
    return cfg


def _config(run: Run, data: Path) -> Config:
    cfg = example_config(run, data)
    cfg.train_cfg.val_interval = run.epochs if run.seed == TUNING_SEED else 2
    cfg.optim_wrapper.optimizer.fused = True  # A quarter faster on a CPU.
    cfg.update(custom_imports=dict(imports=['study.hooks']), custom_hooks=[])
    if run.detector == 'FCOS':
        cfg.custom_hooks.append(dict(type='BFloat16FeaturesHook'))
    if run.schedule in ('cooled', SNOO):
        cfg.custom_hooks.append(dict(type='CoolingHook'))
    if run.schedule == SNOO:
        cfg.custom_hooks.append(dict(type='SNOOHook'))
    return cfg


def train_and_score(run: Run, data: Path, folder: Path) -> Result:
    import faster_coco_eval

    faster_coco_eval.init_as_pycocotools()  # The same figures, in a third of a pass's time.
    cfg, config = _config(run, data), folder / 'config.py'
    cfg.dump(str(config))
    flags = ['--average'] if run.schedule == 'decay' else ['--hold-fraction', '1']
    budget = 0 if run.seed == TUNING_SEED else 8
    flags += ['--cfg-options', f'default_hooks.swa.budget={budget}']
    with ExitStack() as stack:  # The search never stops early, so that its rules can be checked.
        stack.enter_context(mock.patch('mmavg.training.tracks.ALIKE', 0))
        stack.enter_context(mock.patch('mmavg.training.averager.PASSES_AFTER_A_DECAY', budget))
        if main(['train', str(config), '--work-dir', str(folder), *flags]):
            raise SystemExit(1)
    rows = list(map(json.loads, (folder / 'mmavg_record.jsonl').read_text().splitlines()))
    scores = [
        (row, 100 * row['metrics'].get(METRIC, 0)) for row in rows if row['row'] == 'validation'
    ]
    raw, averaged = (
        [[row['step'], ap] for row, ap in scores if row['weights'] == tag and not row['closing']]
        for tag in ('raw', 'swa_')
    )
    closing = {row['label']: ap for row, ap in scores if row['closing']}
    files = {} if run.seed == TUNING_SEED else _score_files(run, cfg, folder)
    return Result(raw, averaged, closing, files)


def _score_files(run: Run, cfg: Config, folder: Path) -> dict[str, list[float]]:
    cfg.update(work_dir=str(folder / 'scoring'), custom_hooks=None, log_level='ERROR')
    cfg.default_hooks.update(logger=None, checkpoint=None, param_scheduler=None)
    runner = build_runner(cfg)
    last = read_checkpoint(folder / f'epoch_{run.epochs}.pth')
    raw, state = last['state_dict'], last['mmavg']['swa_']
    highest = rank_files(load_record(folder)).files[0]  # The rule for noise is replayed later.

    def mix(*terms: tuple[float, Tensors]) -> Tensors:
        """Buffers are the first term's, since a negative share could make a variance negative."""
        mixed = {name: torch.as_tensor(sum(s * each[name] for s, each in terms)) for name in raw}
        trained = dict(runner.model.named_parameters(remove_duplicate=False))
        is_convex = all(share > 0 for share, _ in terms)
        return {
            name: mixed[name] if name in trained or is_convex else terms[0][1][name] for name in raw
        }

    def average(stored: Tensors) -> Tensors:
        return {name: stored.get(f'module.{name}', tensor) for name, tensor in raw.items()}

    narrow, wide = (average(state['other_widths'][width]) for width in (0.02, 0.125))
    candidates = {
        'last raw': raw,
        'verdict': read_checkpoint(folder / highest.path)['state_dict'],
        'half and half': mix((0.5, raw), (0.5, average(state['average']))),
        'step beyond': mix((1.25, narrow), (-0.25, wide)),
    }
    runner.model.train()
    if training_batchnorms(runner.model):
        candidates['raw, refreshed'] = _refreshed(runner, raw)
    scores = {}
    for name, weights in candidates.items():
        runner.model.load_state_dict(weights)
        passes = (runner.val_loop.run(), runner.test_loop.run())
        scores[name] = [100 * metrics.get(METRIC, 0) for metrics in passes]
    return scores


def _refreshed(runner: Runner, weights: Tensors) -> Tensors:
    model = runner.model
    model.load_state_dict(weights)
    refresh_batchnorm(
        model,
        runner.train_dataloader,
        lambda batch: model(**model.data_preprocessor(batch, True), mode='loss'),
    )
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}
