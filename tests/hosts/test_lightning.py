"""What is particular to Lightning. test_contract.py has the promises."""

import argparse
import sys

import pytest
import torch
from support import commands, reference
from support.commands import error_of, mmavg
from support.hosts import column
from support.plain import STEPS, Killed, Net, batches, loss_of, snapshot
from support.reference import assert_close, assert_same
from torch.optim.optimizer import register_optimizer_step_post_hook

from mmavg import InputError, report

pl = pytest.importorskip('lightning.pytorch')
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint  # noqa: E402
from support.on_lightning import Module, Steps, logged, trainer_in  # noqa: E402

from mmavg.lightning import AutoAverage  # noqa: E402


def fit(folder, *callbacks, module=None, splits=('val',), ckpt_path=None, **settings):
    pl.seed_everything(0)
    trainer = trainer_in(folder, *callbacks, **settings)
    loaders = batches('train', shuffle=True), list(map(batches, splits)) or None
    trainer.fit(module or Module(0.3), *loaders, ckpt_path=ckpt_path)
    return trainer


@pytest.mark.parametrize(
    'settings',
    [
        dict(accumulate_grad_batches=3, val_check_interval=3),
        dict(precision='bf16-mixed', num_sanity_val_steps=2, enable_progress_bar=True),
        dict(max_steps=10, max_epochs=-1, reload_dataloaders_every_n_epochs=1),
        dict(splits=('val', 'other')),
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_other_ways_to_train_keep_the_promises(tmp_path, settings):
    averaging = AutoAverage(refresh=lambda module: module.net(**next(iter(batches('train')))))
    plain, watched = fit(tmp_path / 'plain', **settings), fit(tmp_path, averaging, **settings)
    assert_same(snapshot(watched.model), snapshot(plain.model))
    for key, value in plain.callback_metrics.items():
        assert watched.callback_metrics[key] == value
        assert column(logged(watched), key) == column(logged(plain), key)
        assert len(column(logged(watched), f'swa_{key}')) == len(column(logged(plain), key))
    opened = Module.load_from_checkpoint(averaging.best.path)
    checker = trainer_in(tmp_path / 'check', precision=settings.get('precision', 32))
    (scores,) = checker.validate(opened, batches('val'), verbose=False)
    assert scores['val_loss'] == averaging.best.score and opened.hparams.dropout == 0.3
    assert column(logged(watched), 'verdict/score') == [averaging.best.score]


def test_the_other_package_takes_the_same_callback(tmp_path):
    package = pytest.importorskip('pytorch_lightning')

    class Other(Steps, package.LightningModule):
        pass

    trainer = fit(tmp_path, averaging := AutoAverage(), module=Other(), package=package)
    averaging.load_best()
    assert loss_of(trainer.model.net) == pytest.approx(averaging.best.score)
    assert report(trainer.log_dir).deploy == averaging.best


def test_torchmetrics_score_each_pass_alone(tmp_path):
    from torchmetrics import MeanMetric

    class Measured(Module):
        def __init__(self):
            super().__init__()
            self.mean = MeanMetric()

        def validation_step(self, batch, batch_idx):
            self.mean.update(self.net(**batch))
            self.log('val_error', self.mean, batch_size=8)
            super().validation_step(batch, batch_idx)

    rows = logged(fit(tmp_path, AutoAverage('val_error'), module=Measured()))
    for prefix in ('', 'swa_'):
        assert column(rows, f'{prefix}val_error') == pytest.approx(
            column(rows, f'{prefix}val_loss')
        )


def test_the_key_is_that_of_the_checkpoints(tmp_path):
    trainer = fit(
        tmp_path, ModelCheckpoint(tmp_path, monitor='val_loss', mode='max'), AutoAverage()
    )
    found = report(tmp_path)
    assert (found.key, found.rule) == ('val_loss', 'greater')
    assert found.deploy.score >= max(column(logged(trainer), 'val_loss'))


def test_early_stopping_follows_the_average_and_sits_out_an_unscored_validation(tmp_path):
    stopping = EarlyStopping('swa_val_loss', patience=1, min_delta=99)
    trainer = fit(tmp_path, stopping, averaging := AutoAverage(eval_interval=2), max_epochs=9)
    assert trainer.current_epoch == 4 and averaging.best.score is not None


class Decaying(Module):
    rates = []

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        optimizer.register_step_post_hook(
            lambda each, *_: self.rates.append(each.param_groups[0]['lr'])
        )
        factors = [0.25, 0.5, 1] + [0.9**step for step in range(1, 30)]
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: factors[step])
        return [optimizer], [dict(scheduler=schedule, interval='step')]


@pytest.mark.parametrize('hold_lr, share', [(True, 0.5), (1, 1)])
def test_the_rate_is_held_after_its_warm_up_also_across_a_resume(tmp_path, hold_lr, share):
    Decaying.rates = []
    fit(tmp_path, ModelCheckpoint(tmp_path), AutoAverage(hold_lr=hold_lr), module=Decaying())
    (newest,) = tmp_path.glob('epoch=*')
    resume = dict(module=Decaying(), ckpt_path=newest, max_epochs=5)
    with pytest.raises(InputError, match='was trained with hold_lr'):
        fit(tmp_path, AutoAverage(), **resume)
    fit(tmp_path, ModelCheckpoint(tmp_path), AutoAverage(hold_lr=hold_lr), **resume)
    assert Decaying.rates == pytest.approx([share * r for r in (0.025, 0.05, *[0.1] * 18)])


def test_a_resume_into_a_new_version_stays_with_the_files_to_beat(tmp_path):
    first = fit(tmp_path, earlier := AutoAverage())
    resume = dict(ckpt_path=first.checkpoint_callback.best_model_path, max_epochs=5)
    second = fit(tmp_path, later := AutoAverage(), **resume)
    assert second.log_dir != first.log_dir and later.best.score <= earlier.best.score
    assert report(first.log_dir).progress == [5, 5]


def test_a_stopped_run_says_how_far_it_is_and_how_to_go_on(tmp_path):
    def kill(trainer, *_):
        assert report(tmp_path).status == 'running'
        if trainer.current_epoch == 2:
            raise Killed

    killer = pl.callbacks.LambdaCallback(on_train_batch_start=kill)
    with pytest.raises(Killed):
        fit(tmp_path, AutoAverage(work_dir=tmp_path), killer)
    found = report(tmp_path)
    assert (found.status, found.progress) == ('stopped', [2, 4]) and 'ckpt_path' in found.advice


def test_without_validation_the_default_width_is_the_guess(tmp_path):
    fit(tmp_path, averaging := AutoAverage(), splits=())
    assert (averaging.best.weights, averaging.best.score) == ('swa_', None)
    Module.load_from_checkpoint(averaging.best.path)


def test_the_best_file_reaches_tensorboard(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    trainer = fit(
        tmp_path, averaging := AutoAverage(), logger=pl.loggers.TensorBoardLogger(tmp_path)
    )
    events = EventAccumulator(trainer.log_dir).Reload()
    assert events.Scalars('verdict/score')[0].value == pytest.approx(averaging.best.score)
    assert len(events.Scalars('swa_val_loss')) == 4
    (file,) = events.Tensors('verdict/file/text_summary')
    assert file.tensor_proto.string_val == [averaging.best.path.encode()]


@pytest.mark.parametrize('cause', ['swa_val_loss', 'DeepSpeedStrategy', 'replaces', 'lacks a part'])
def test_what_cannot_work_is_refused_before_the_first_step(tmp_path, monkeypatch, cause):
    others, settings = [], {}
    if cause == 'swa_val_loss':
        others = [ModelCheckpoint(monitor=cause)]
    elif cause == 'DeepSpeedStrategy':  # Known by its name, since the real one needs a GPU.
        settings = dict(strategy=type(cause, (pl.strategies.SingleDeviceStrategy,), {})())
    elif cause == 'replaces':
        others = [pl.callbacks.StochasticWeightAveraging(0.1)]
    else:
        connectors = sys.modules['lightning.pytorch.trainer.connectors.checkpoint_connector']
        monkeypatch.delattr(connectors._CheckpointConnector, 'dump_checkpoint')
    monkeypatch.setattr(Net, 'watch', pytest.fail)
    with pytest.raises(InputError, match=cause):
        fit(tmp_path, AutoAverage(), *others, **settings)


@pytest.mark.parametrize('given', ['the folder', 'the files'])
def test_a_run_without_mmavg_is_averaged_in_the_order_of_its_steps(tmp_path, given):
    trainer = fit(tmp_path, ModelCheckpoint(save_top_k=-1, save_last=True), max_epochs=12)
    folder = tmp_path / trainer.log_dir / 'checkpoints'
    sources = [trainer.log_dir] if given == 'the folder' else sorted(folder.glob('epoch=*'))
    mmavg('average', *sources, '--last', 2, '-o', tmp_path / 'mean.ckpt')
    last = (folder / f'epoch={epoch}-step={STEPS * (epoch + 1)}.ckpt' for epoch in (10, 11))
    states = [snapshot(Module.load_from_checkpoint(path)) for path in last]
    opened = Module.load_from_checkpoint(tmp_path / 'mean.ckpt')
    assert_close(snapshot(opened), reference.combine(states, [0.5, 0.5]))
    assert opened.hparams.dropout == 0.3 and 'loops' not in torch.load(tmp_path / 'mean.ckpt')


def test_hyperparameters_of_any_class_stop_no_run(tmp_path, capsys):
    module = Module()
    module.hparams['options'] = argparse.ArgumentError(None, 'of no allowed class').args, Net
    fit(tmp_path, averaging := AutoAverage(work_dir=tmp_path), module=module)
    averaging.load_best()
    assert report(tmp_path).deploy == averaging.best
    assert '--trust-checkpoints' in error_of(capsys, 'export', tmp_path, '-o', tmp_path / 'a.ckpt')


def test_importing_mmavg_loads_no_trainer_and_a_missing_one_gets_one_line():
    script = """
import sys, mmavg
mmavg.Averager
print({'lightning', 'pytorch_lightning', 'transformers'} & {*sys.modules})
sys.modules.update(dict.fromkeys(['lightning', 'pytorch_lightning', 'transformers']))
for name in ('lightning', 'huggingface'):
    try:
        __import__(f'mmavg.{name}')
    except ImportError as error:
        print(error)
"""
    loaded, first, second = commands.run('python', '-c', script).splitlines()[-3:]
    assert loaded == 'set()' and '[lightning]' in first and '[huggingface]' in second


@pytest.mark.parametrize('mode', ['min', 'max'])
def test_a_key_of_no_known_direction_takes_the_checkpoints(tmp_path, mode):
    class Surprised(Module):
        def validation_step(self, batch, batch_idx):
            self.log('surprise', self.net(**batch).mean(), batch_size=8)

    saver, averaging = (
        ModelCheckpoint(tmp_path, monitor='surprise', mode=mode),
        AutoAverage('surprise'),
    )
    fit(tmp_path, saver, averaging, module=Surprised())
    assert report(tmp_path).rule == {'min': 'less', 'max': 'greater'}[mode]
    scores = averaging.best.score, float(saver.best_model_score)
    assert averaging.best.score == {'min': min, 'max': max}[mode](scores)


def test_a_fast_dev_run_writes_nothing(tmp_path):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob('*') if path.is_file()}

    fit(tmp_path, AutoAverage(work_dir=tmp_path))
    before = contents()
    fit(tmp_path, averaging := AutoAverage(work_dir=tmp_path), fast_dev_run=True)
    assert contents() == before and averaging.best is None


def test_the_best_checkpoint_from_before_mmavg_competes(tmp_path):
    def saver():
        return ModelCheckpoint(tmp_path, monitor='val_loss', save_last=True)

    def spoil(trainer, module):
        module.net.head.bias.data += 9

    fit(tmp_path, first := saver(), max_epochs=2)
    spoiler, averaging = pl.callbacks.LambdaCallback(on_validation_start=spoil), AutoAverage()
    fit(tmp_path, saver(), spoiler, averaging, ckpt_path=tmp_path / 'last.ckpt')
    assert averaging.best.score == pytest.approx(float(first.best_model_score))
    averaging.load_best(module := Module())
    assert loss_of(module.net) == pytest.approx(averaging.best.score)


def test_the_rate_is_held_beside_a_finder_of_the_rate(tmp_path):
    class Tunable(Decaying):
        lr = 0.1

    finder = pl.callbacks.LearningRateFinder(num_training_steps=12, update_attr=False)
    fit(tmp_path, finder, AutoAverage(hold_lr=1, work_dir=tmp_path), module=Tunable())
    assert len(set(Decaying.rates[-13:])) == 1 and report(tmp_path).status == 'finished'
    fit(tmp_path, AutoAverage(work_dir=tmp_path))  # The folder is free again.


@pytest.mark.parametrize('when', ['before', 'after'])
def test_a_warm_up_that_the_module_sets_stays(tmp_path, when):
    used = []

    class Warming(Module):
        def optimizer_step(self, epoch, batch_idx, optimizer, closure):
            (group,), rate = optimizer.param_groups, 0.3 * min(1, (self.global_step + 1) / 4)
            if when == 'before':
                group['lr'] = rate
            optimizer.step(closure=closure)
            if when == 'after':
                group['lr'] = rate

    with register_optimizer_step_post_hook(lambda o, *_: used.append(o.param_groups[0]['lr'])):
        fit(tmp_path, module=Warming(), max_epochs=2)
        fit(tmp_path, AutoAverage(hold_lr=True), module=Warming(), max_epochs=2)
    assert used[8:] == pytest.approx([rate / 2 for rate in used[:8]]) and min(used[:8]) == 0.075


def test_it_can_be_written_in_the_yaml_of_lightning_s_cli(tmp_path, monkeypatch):
    pytest.importorskip('jsonargparse')
    from lightning.pytorch.cli import LightningCLI

    (config := tmp_path / 'config.yaml').write_text(f"""
trainer:
  default_root_dir: {tmp_path}
  accelerator: cpu
  max_epochs: 2
  callbacks:
    - class_path: mmavg.lightning.AutoAverage
      init_args:
        work_dir: {tmp_path}
        begin: 2
        interval: 3
        method:
          class_path: mmavg.Exponential
          init_args:
            decay: 0.9
""")
    monkeypatch.setattr(sys, 'argv', ['main.py'])
    cli = LightningCLI(Module, args=['--config', str(config)], run=False)
    cli.trainer.fit(cli.model, batches('train'), batches('val'))
    info = torch.load(tmp_path / 'swa_model_8.ckpt')['meta']['mmavg']
    assert (info['method'], info['sampled']) == (dict(name='Exponential', momentum=0.1), [5, 8])
