"""Random set-ups of Lightning, each with and without mmavg."""

import random

import numpy as np
import pytest
import torch
from support.differential import AVERAGING, Seen, drawn, every_setup, is_ours, sometimes
from support.hosts import column
from support.plain import Net, points, snapshot

from mmavg import report

pl = pytest.importorskip('lightning.pytorch')
from lightning.pytorch import callbacks as stock  # noqa: E402
from support.on_lightning import Scoring, logged, trainer_in  # noqa: E402
from torchmetrics import MeanMetric  # noqa: E402

from mmavg.lightning import AutoAverage  # noqa: E402

CHOICES = dict(
    precision=['32-true', '32-true', 'bf16-mixed', '64-true'],
    accumulation=[1, 1, 2, 3],
    length=[dict(max_epochs=4), dict(max_epochs=4), dict(max_steps=7, max_epochs=-1)],
    validating=[
        {},
        {},
        dict(val_check_interval=2),
        dict(val_check_interval=3, check_val_every_n_epoch=None),
        dict(check_val_every_n_epoch=2),
        dict(num_sanity_val_steps=2, inference_mode=False),
        dict(reload_dataloaders_every_n_epochs=1),
    ],
    workers=[0] * 6 + [1, 'persistent'],
    loaders=[1, 1, 2],
    shares_a_generator=sometimes(),
    optimizing=['plain', 'plain', 'decay', 'plateau', 'manual', 'schedule-free'],
    saving=[{}, dict(monitor=True, save_top_k=2), dict(every_n_train_steps=2, save_top_k=-1)],
    key=['val_loss', 'val_mean', 'val_heard'],
    stops_early=sometimes(4),
    prunes=sometimes(6),
    unfreezes=sometimes(6),
    clips=sometimes(4),
    bar=[None] * 4 + ['TQDMProgressBar', 'RichProgressBar'],
    profiler=[None] * 4 + ['simple'],
    resumes=sometimes(),
    loads_best=sometimes(),
    averaging=AVERAGING,
)


class Noisy(torch.utils.data.Dataset):
    def __init__(self, split):
        self.points = points(split)

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        return {**self.points[index], 'draw': torch.rand(())}


class Data(pl.LightningDataModule):
    def __init__(self, setup):
        super().__init__()
        self.count = setup.loaders
        self.settings = dict(
            shuffle=True,
            num_workers=int(bool(setup.workers)),
            persistent_workers=setup.workers == 'persistent',
            generator=torch.Generator().manual_seed(0) if setup.shares_a_generator else None,
        )

    def train_dataloader(self):
        return torch.utils.data.DataLoader(Noisy('train'), 8, **self.settings)

    def val_dataloader(self):
        splits = ('val', 'other')[: self.count]
        return [torch.utils.data.DataLoader(Noisy(each), 4, **self.settings) for each in splits]


class Module(pl.LightningModule):
    """It keeps state between its validation hooks, reads the trainer's, and writes predictions."""

    def __init__(self, optimizing):
        super().__init__()
        self.save_hyperparameters()
        self.net, self.mean = Net(0.2), MeanMetric()
        self.backbone = self.net.stem
        self.automatic_optimization = optimizing != 'manual'
        self.outputs, self.validations = {0: [], 1: []}, 0

    def training_step(self, batch, batch_idx):
        loss = self.net(batch['x'] + 0.1 * batch['draw'][:, None], batch['y']).mean()
        self.log('train_loss', loss, on_step=True, on_epoch=True, batch_size=8)
        if not self.automatic_optimization:
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        return loss

    def _switch(self, mode):
        for optimizer in self.trainer.optimizers if self.trainer.state.fn == 'fit' else ():
            getattr(optimizer, mode, dict)()

    def on_train_batch_start(self, batch, batch_idx):
        self._switch('train')

    def on_validation_start(self):
        self._switch('eval')

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        errors = self.net(batch['x'], batch['y'])
        self.outputs[dataloader_idx] += errors.tolist()
        if dataloader_idx == 0:
            self.mean.update(errors)
            self.log('val_mean', self.mean, batch_size=4, add_dataloader_idx=False)
        draws = batch['draw'].mean() + torch.rand(()) + random.random() + np.random.rand()
        self.log('val_draw', draws, batch_size=4)
        return errors

    def on_validation_epoch_end(self):
        self.validations += 1
        self.log('val_loss', np.mean(self.outputs[0]), prog_bar=True)
        if self.trainer.state.fn == 'fit' and not self.trainer.sanity_checking:
            assert self.trainer.callback_metrics['train_loss_step'] > 0
            self.logger.log_metrics({'by_hand': self.outputs[0][0]}, self.global_step)
            with open(f'{self.logger.log_dir}/../predictions_{self.current_epoch}', 'w') as file:
                print(sorted(self.outputs[0]), file=file)
        for outputs in self.outputs.values():
            outputs.clear()

    def configure_optimizers(self):
        kind, trained = self.hparams.optimizing, [p for p in self.parameters() if p.requires_grad]
        if kind == 'schedule-free':
            return pytest.importorskip('schedulefree').AdamWScheduleFree(trained, 0.05)
        optimizer, schedulers = torch.optim.SGD(trained, 0.1, 0.5), torch.optim.lr_scheduler
        if kind == 'decay':
            decay = dict(scheduler=schedulers.ExponentialLR(optimizer, 0.9), interval='step')
            return [optimizer], [decay]
        if kind == 'plateau':
            plateau = schedulers.ReduceLROnPlateau(optimizer, patience=0)
            return [optimizer], [dict(scheduler=plateau, monitor='val_loss', strict=False)]
        return optimizer


class Clipping(pl.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        module.net.head.bias.data.clamp_(-0.05, 0.05)


def recorder(seen):
    """Of every hook but that of a checkpoint, through which mmavg's files go too."""

    def hook(name):
        return lambda trainer, module, *_, **__: seen.events.append(
            (name, trainer.global_step, trainer.current_epoch, module.training, seen.children())
        )

    names = {name for name in vars(pl.Callback) if name.startswith('on_')} - {'on_save_checkpoint'}
    return stock.LambdaCallback(**{name: hook(name) for name in names if 'predict' not in name})


def callbacks_of(setup, folder, module):
    saving = dict(setup.saving, **{'monitor': setup.key} if 'monitor' in setup.saving else {})
    found = [stock.ModelCheckpoint(folder, save_last=True, **saving), stock.LearningRateMonitor()]
    found += [stock.EarlyStopping(setup.key, patience=2, strict=False)] * setup.stops_early
    found += [Clipping()] * setup.clips + ([getattr(stock, setup.bar)()] if setup.bar else [])
    if setup.prunes:
        weights, settings = [(module.net.head, 'weight')], dict(use_lottery_ticket_hypothesis=False)
        found.append(stock.ModelPruning('l1_unstructured', weights, amount=0.2, **settings))
    if setup.unfreezes and setup.optimizing == 'plain':
        found.append(stock.BackboneFinetuning(1, backbone_initial_ratio_lr=0.5))
    return found


def fit(setup, folder, seen, averaged, **settings):
    pl.seed_everything(0)
    seen.begin()
    module, scoring = Module(setup.optimizing), Scoring()
    own = dict(callbacks=[scoring], load_best_at_end=setup.loads_best, **setup.averaging)
    averaging = [AutoAverage(setup.key, 'min', **own)] * averaged
    trainer = trainer_in(
        folder,
        *callbacks_of(setup, folder, module),
        *(scoring, recorder(seen), *averaging),
        precision=setup.precision,
        accumulate_grad_batches=setup.accumulation if module.automatic_optimization else 1,
        enable_progress_bar=bool(setup.bar),
        profiler=setup.profiler,
        **{**setup.validating, **setup.length, **settings},
    )
    last = folder / 'last.ckpt'
    trainer.fit(module, Data(setup), ckpt_path=last if last.exists() else None)
    seen.note_random_streams()
    if not setup.loads_best:
        seen.weights[trainer.log_dir[-1]] = snapshot(module)
    rows = ({k: v for k, v in row.items() if v and not is_ours(k)} for row in logged(trainer))
    seen.logs += [row for row in rows if row.keys() - {'epoch', 'step'}]
    metrics = {k: float(v) for k, v in trainer.callback_metrics.items() if not is_ours(k)}
    seen.returned.append((metrics, module.validations, module.training, seen.children()))
    return trainer, *averaging


def run(setup, folder, averaged):
    seen = Seen()
    if setup.resumes:
        fit(setup, folder, seen, averaged, max_epochs=2, max_steps=-1)
    trainer, *averaging = fit(setup, folder, seen, averaged)
    edges = ('on_train_batch_end', 'on_validation_end', 'on_train_end')
    story = ' '.join(event[0] for event in seen.events if event[0] in edges)
    # Where the run ends on weights that no validation saw, mmavg scores them, and the hooks write.
    ends_scored = 'on_train_batch_end on_train_end' not in story and not setup.prunes
    for path in (
        each for each in folder.rglob('*.*') if not is_ours(each.name) and each.suffix != '.csv'
    ):
        seen.files[str(path.relative_to(folder))] = None
        if path.suffix == '.ckpt':
            seen.weights[path.name] = torch.load(path, weights_only=False)['state_dict']
    if ends_scored and setup.workers != 'persistent':
        seen.files.update({each.name: each.read_text() for each in folder.rglob('predictions_*')})
    return seen, trainer, *averaging


def score_of(module, setup, folder):
    checker = trainer_in(folder, Scoring(), precision=setup.precision)
    return checker.validate(module, Data(setup), verbose=False)[0][setup.key]


@every_setup
def test_averaging_only_watches_and_the_best_file_earns_its_score(tmp_path, seed):
    setup = drawn(seed, CHOICES)
    setup.prunes &= not setup.resumes  # Lightning cannot resume the optimizer of a pruned module.
    plain = run(setup, tmp_path / 'plain', averaged=False)[0]
    watched, trainer, averaging = run(setup, tmp_path / 'run', averaged=True)
    watched.assert_equals(plain)
    found = report(tmp_path / 'run')
    assert (found.problems, found.deploy) == ([], averaging.best)

    rows = logged(trainer)
    for row in rows if setup.workers != 'persistent' else ():
        for key in (key for key in row if key.startswith('swa_val_draw') and row[key]):
            assert row[key] in [each.get(key[4:]) for each in watched.logs]

    opened = Module.load_from_checkpoint(averaging.best.path, map_location='cpu')
    for module in [opened, trainer.lightning_module][: 1 + setup.loads_best]:
        score = score_of(module, setup, tmp_path / 'check')
        assert score == pytest.approx(averaging.best.score, rel=1e-5)
    if setup.clips and setup.optimizing != 'schedule-free':
        last = max((tmp_path / 'run').glob('swa_model_*'), default=averaging.best.path)
        assert Module.load_from_checkpoint(last).net.head.bias.abs() <= 0.05 + 1e-6
    assert column(rows, 'verdict/score') == pytest.approx([averaging.best.score])
    scores = [float(row[setup.key]) for row in plain.logs if setup.key in row]
    assert averaging.best.score <= min(scores, default=np.inf) * (1 + 1e-6)
