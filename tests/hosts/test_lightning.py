"""What is particular to Lightning. test_contract.py has the promises."""

import argparse
import signal
import sys
from contextlib import suppress

import pytest
import torch
from support import commands
from support.commands import printed
from support.hosts import column
from support.plain import STEPS, Killed, Net, batches, loss_of, snapshot
from torch.optim.optimizer import register_optimizer_step_post_hook

from mmavg import InputError, report

pl = pytest.importorskip('lightning.pytorch')
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint  # noqa: E402
from support.on_lightning import Module, Scoring, Steps, logged, trainer_in  # noqa: E402

from mmavg.lightning import AutoAverage  # noqa: E402


def fit(folder, *callbacks, module=None, splits=('val',), ckpt_path=None, **settings):
    pl.seed_everything(0)
    trainer = trainer_in(folder, *callbacks, **settings)
    loaders = batches('train', shuffle=True), list(map(batches, splits)) or None
    trainer.fit(module or Module(0.3), *loaders, ckpt_path=ckpt_path)
    return trainer


def test_the_other_package_takes_the_same_callback(tmp_path):
    package = pytest.importorskip('pytorch_lightning')

    class Other(Steps, package.LightningModule):
        pass

    trainer = fit(tmp_path, averaging := AutoAverage(), module=Other(), package=package)
    averaging.load_best()
    assert loss_of(trainer.model.net) == pytest.approx(averaging.best.score)
    assert report(trainer.log_dir).deploy == averaging.best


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
    assert (found.status, found.progress) == ('stopped', [2, 4]) and 'Resume it' in str(found)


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


def test_hyperparameters_of_any_class_stop_no_run(tmp_path, capsys):
    module = Module()
    module.hparams['options'] = argparse.ArgumentError(None, 'of no allowed class').args, Net
    fit(tmp_path, averaging := AutoAverage(work_dir=tmp_path), module=module)
    averaging.load_best()
    assert report(tmp_path).deploy == averaging.best
    assert '--trust-checkpoints' in printed(capsys, 'export', tmp_path, '-o', tmp_path / 'a.ckpt')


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

    def spoil(trainer, module, *_):  # Before each step, so that the averages are spoilt too.
        module.net.head.bias.data += 9

    fit(tmp_path, first := saver(), max_epochs=2)
    spoiler, averaging = pl.callbacks.LambdaCallback(on_train_batch_start=spoil), AutoAverage()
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
        load_best_at_end: true
        callbacks:
          - class_path: support.on_lightning.Scoring
        monitor: val_heard
        mode: min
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
    assert cli.trainer.validate(cli.model, batches('val'))[0]['val_heard'] == pytest.approx(
        report(tmp_path).deploy.score
    )
    assert info['metrics'].keys() == {'val_heard', 'val_loss'}


def test_a_sigterm_late_in_the_extra_pass_stops_the_fit(tmp_path, monkeypatch):
    def send(net):
        monkeypatch.setattr(Net, 'watch', send if net.training else None)
        net.training or signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Net, 'watch', send)
    trainer = trainer_in(tmp_path, averaging := AutoAverage())
    with pytest.raises(SystemExit):
        trainer.fit(Module(), batches('train'), batches('val'))
    assert trainer.global_step == STEPS == averaging.best.step


def test_ctrl_c_leaves_the_best_file_so_far(tmp_path, monkeypatch):
    def press(trainer, *_):
        if trainer.current_epoch == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(signal, 'signal', lambda *_: None)  # Lightning would ignore it for good.
    with suppress(SystemExit):
        fit(
            tmp_path,
            averaging := AutoAverage(),
            pl.callbacks.LambdaCallback(on_train_batch_start=press),
        )
    averaging.load_best(module := Module())
    assert loss_of(module.net) == pytest.approx(averaging.best.score)


@pytest.mark.slow
@pytest.mark.parametrize('strategy', ['ddp_spawn', 'ddp_notebook'])
def test_spawned_ranks_hand_the_best_file_back(tmp_path, strategy):
    command = 'python', '-m', 'support.spawning', tmp_path, strategy
    output, _ = commands.start(*command, MASTER_PORT=commands.free_port()).communicate(timeout=420)
    score, loaded = map(float, output.split()[-2:])
    assert (
        score == pytest.approx(loaded) == report(tmp_path / 'lightning_logs/version_0').deploy.score
    )


def test_a_module_that_swaps_its_own_ema_in_gets_no_false_score(tmp_path):
    class Swapping(Module):
        def on_validation_start(self):
            self.kept = snapshot(self.net)
            self.net.load_state_dict(Net().state_dict())

        def on_validation_end(self):
            self.net.load_state_dict(self.kept)

    trainer = fit(tmp_path, averaging := AutoAverage(), module=Swapping())
    assert 'swa_val_loss' not in trainer.callback_metrics
    opened = Module.load_from_checkpoint(averaging.best.path)
    assert loss_of(opened.net) == pytest.approx(averaging.best.score)


def test_a_hook_cannot_put_other_weights_into_the_file(tmp_path):
    def edit(trainer, module, checkpoint):
        checkpoint['state_dict'] = Module().state_dict()
        checkpoint['optimizers'] = len(checkpoint['optimizer_states'])

    fit(tmp_path, averaging := AutoAverage(), pl.callbacks.LambdaCallback(on_save_checkpoint=edit))
    saved = torch.load(averaging.best.path)
    assert saved['optimizers'] == 1 and not saved.keys() & {'optimizer_states', 'callbacks'}
    opened = Module.load_from_checkpoint(averaging.best.path)
    assert loss_of(opened.net) == pytest.approx(averaging.best.score)


def test_logged_metrics_are_sent_to_the_cpu_no_more_often_than_without_mmavg(tmp_path, monkeypatch):
    results, moves = type(trainer_in(tmp_path).validate_loop._results), []
    monkeypatch.setattr(results, 'cpu', lambda self: moves.append(self))
    fit(tmp_path)
    without = len(moves)
    fit(tmp_path, AutoAverage())
    assert len(moves) == 2 * without > 0


@pytest.mark.parametrize('is_manual', [False, True])
def test_batchnorm_is_refreshed_from_the_training_loader(tmp_path, is_manual):
    class Stepping(Module):
        def training_step(self, batch):
            self.log('train_loss', loss := self.net(**batch).mean(), on_epoch=True)
            if is_manual:
                self.optimizers().step(lambda: self.manual_backward(loss))
            return loss

    (module := Stepping()).automatic_optimization = not is_manual
    trainer = fit(tmp_path, averaging := AutoAverage(), module=module, splits=())
    net = Module.load_from_checkpoint(averaging.best.path).net
    mean = net.stem(next(iter(batches('train', 32)))['x']).mean(0)
    torch.testing.assert_close(net.norm.running_mean, mean)
    assert trainer.global_step == 4 * STEPS == len(column(logged(trainer), 'train_loss_step'))


def test_a_score_that_an_unlisted_callback_logs_gets_the_remedy(tmp_path, capsys):
    fit(tmp_path, Scoring(), averaging := AutoAverage('val_heard', 'min'))
    assert averaging.best.weights == 'raw' and 'callbacks=[...]' in capsys.readouterr().err


def test_a_loader_that_cannot_start_anew_and_a_saver_that_would_listen_are_refused(tmp_path):
    with pytest.raises(InputError, match='would use up its batches'):
        trainer_in(tmp_path, AutoAverage()).fit(Module(), batches('train'), iter(batches('val')))
    with pytest.raises(InputError, match='Leave it out'):
        AutoAverage(callbacks=[ModelCheckpoint()])
