"""The commands on folders that other trainers wrote, with and without mmavg."""

import argparse
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file
from support import reference
from support.commands import as_json, error_of, mmavg, printed
from support.hosts import column, host_named
from support.plain import STEPS, Net, batches, loss_of, sgd, snapshot, train_an_epoch
from support.reference import assert_close, assert_same

from mmavg import Averager, InputError, Scorer, Uniform, average, export, report, search


def mean_of(*states):
    return reference.combine(states, [1 / len(states)] * len(states))


def touch_in_reverse(paths):
    """As a copy may leave them."""
    for time, path in enumerate(sorted(paths, reverse=True), 10**9):
        os.utime(path, (time, time))


class TestLightning:
    @pytest.fixture(autouse=True)
    def parts(self):
        self.pl = pytest.importorskip('lightning.pytorch')
        from support import on_lightning

        self.on = on_lightning

    def fit(self, folder, *callbacks, module=None, epochs=6, **saving):
        saver = self.pl.callbacks.ModelCheckpoint(**{'save_top_k': -1, **saving})
        trainer = self.on.trainer_in(folder, saver, *callbacks, max_epochs=epochs)
        trainer.fit(module or self.on.Module(), batches('train'), batches('val'))
        return trainer, column(self.on.logged(trainer), 'val_loss')

    def weights(self, path):
        return snapshot(self.on.Module.load_from_checkpoint(path, weights_only=False))

    @pytest.mark.parametrize('name', ['{epoch}-{val_loss:.2f}', '{val_loss:.4f}'])
    def test_the_order_is_that_of_the_steps_in_the_files(self, tmp_path, name):
        trainer, _ = self.fit(
            tmp_path, filename=name, save_last=True, auto_insert_metric_name=False
        )
        paths = [p for p in tmp_path.rglob('*.ckpt') if p.name != 'last.ckpt']
        touch_in_reverse(paths)
        paths.sort(key=lambda path: torch.load(path)['global_step'])
        expected = mean_of(*map(self.weights, paths[-2:]))
        for given in ([tmp_path], [trainer.log_dir], sorted(paths)):
            mmavg('average', *given, '--last', 2, '-o', tmp_path / 'mean/a.ckpt', '--force')
            assert_close(self.weights(tmp_path / 'mean/a.ckpt'), expected)

    @pytest.mark.parametrize('evidence', ['log', 'monitor', 'both, elsewhere'])
    def test_a_run_without_mmavg_has_its_curve_and_its_best_file(self, tmp_path, evidence):
        saving = dict(monitor='val_loss', save_top_k=3) if evidence != 'log' else {}
        folder = tmp_path / 'models' if 'elsewhere' in evidence else tmp_path
        saving.update(dirpath=folder if 'elsewhere' in evidence else None)
        trainer, scores = self.fit(tmp_path, **saving)
        if evidence == 'monitor':
            os.remove(f'{trainer.log_dir}/metrics.csv')
        found, order = report(folder), sorted(range(6), key=scores.__getitem__)
        assert order[0] != 5 and (found.key, found.rule) == ('val_loss', 'less')
        assert (found.deploy.step, found.deploy.score) == (STEPS * (order[0] + 1), min(scores))
        curve = [row['score'] for row in found.validations]
        assert curve == (
            [scores[n] for n in sorted(order[:3])] if evidence == 'monitor' else scores
        )
        shipped = export(folder, tmp_path / 'out/model.ckpt')
        assert loss_of(self.on.Module.load_from_checkpoint(shipped.path).net) == shipped.score
        best = average(folder, best=2, out=tmp_path / 'out/best.ckpt').sources
        assert [torch.load(path)['epoch'] for path in best] == sorted(order[:2])

    @pytest.mark.parametrize('saving', [{}, dict(monitor='val_loss', filename='{val_loss}')])
    def test_of_two_runs_in_a_folder_the_newer_counts(self, tmp_path, saving):
        self.fit(tmp_path, dirpath=tmp_path, **saving)
        earlier = set(tmp_path.glob('*.ckpt'))
        self.fit(tmp_path, module=self.on.Module(0.5), epochs=3, dirpath=tmp_path, **saving)
        sources = average(tmp_path, last=3, out=tmp_path / 'out/mean.ckpt').sources
        assert set(sources) == set(map(str, set(tmp_path.glob('*.ckpt')) - earlier))

    def test_hyperparameters_are_passed_on_without_being_built(self, tmp_path, monkeypatch, capsys):
        omegaconf = pytest.importorskip('omegaconf')

        class Program:
            def __reduce__(self):
                return os.mkdir, (str(tmp_path / 'ran'),)

        options = dict(
            options=argparse.Namespace(rate=0.3, sizes=[1, 2]),
            config=omegaconf.OmegaConf.create({'a': {'b': [1, 'two']}}),
        )
        (module := self.on.Module()).hparams.update(options, program=Program())
        self.fit(tmp_path, module=module, epochs=2)
        with monkeypatch.context() as patch:
            patch.setattr(omegaconf.DictConfig, '__setstate__', pytest.fail)
            assert 'Left out program' in printed(
                capsys, 'export', tmp_path, '-o', tmp_path / 'o/a.ckpt'
            )
            mmavg('average', tmp_path, '--last', 2, '-o', tmp_path / 'o/b.ckpt')
        for path in tmp_path.glob('o/*'):
            assert torch.load(path, weights_only=False)['hyper_parameters'] == dict(
                options, dropout=0
            )
        assert not (tmp_path / 'ran').exists()

    def test_a_compiled_part_keeps_the_keys_of_the_run_s_own_files(self, tmp_path):
        from mmavg.lightning import AutoAverage

        module = self.on.Module()
        module.net.head = torch.compile(module.net.head, backend='eager')
        self.fit(tmp_path, AutoAverage(), module=module, epochs=1)
        mmavg('average', tmp_path, '--from-state', '-o', tmp_path / 'o/a.ckpt')
        paths = tmp_path / 'o/a.ckpt', next(tmp_path.rglob('swa_model_*'))
        assert_same(*(torch.load(path)['state_dict'] for path in paths))

    def test_runs_stand_side_by_side(self, tmp_path, capsys):
        runs = [self.fit(tmp_path, module=self.on.Module(each))[0].log_dir for each in (0.9, 0.0)]
        runs.append(self.fit(tmp_path, monitor='val_loss', mode='max')[0].log_dir)
        found = as_json(capsys, 'report', *runs)['runs']
        ranked = sorted(runs[:2], key=lambda run: report(run).deploy.score)
        assert [each['path'] for each in found] == [*ranked, runs[2]]
        assert 'dropout' not in str(found)
        assert [bool(each['measures_otherwise']) for each in found] == [False, False, True]


class TestTrainer:
    @pytest.fixture(autouse=True)
    def parts(self):
        pytest.importorskip('transformers')
        from support import on_transformers, tiny_transformers

        self.on, self.tiny = on_transformers, tiny_transformers

    def train(self, folder, model=None, **settings):
        trainer = self.on.trainer_in(folder, model, **{'save_total_limit': None, **settings})
        trainer.train()
        return column(trainer.state.log_history, 'eval_loss')

    @pytest.mark.parametrize('greater', [False, True])
    def test_a_run_without_mmavg_has_its_curve_and_its_best_folder(self, tmp_path, greater):
        key = dict(metric_for_best_model='loss', greater_is_better=True) if greater else {}
        scores = self.train(tmp_path / 'run', num_train_epochs=6, **key)
        touch_in_reverse(tmp_path.glob('run/*'))
        found, best = report(tmp_path / 'run'), (max if greater else min)(scores)
        assert [row['score'] for row in found.validations] == scores and best != scores[-1]
        assert (found.deploy.score, found.status, found.progress) == (best, 'finished', [24, 24])
        shipped = export(tmp_path / 'run', tmp_path / 'model')
        assert loss_of(self.on.Model.from_pretrained(shipped.path).net) == pytest.approx(best)
        assert shipped.score == best and not any(tmp_path.glob('run/*mmavg*'))

    def test_an_earlier_run_s_later_checkpoints_are_left_out(self, tmp_path, capsys):
        self.train(tmp_path)
        scores = self.train(tmp_path, num_train_epochs=2, learning_rate=0.001)
        assert report(tmp_path).deploy.score == min(scores)
        output = printed(capsys, 'average', tmp_path, '--last', 2, '-o', tmp_path / 'mean')
        assert 'from checkpoint-4, checkpoint-8' in output and 'Left out checkpoint-12' in output

    def test_a_run_without_mmavg_that_follows_one_with_it_is_the_newest(self, tmp_path):
        host_named('transformers').train(tmp_path)
        scores = self.train(tmp_path, learning_rate=0.001)
        assert report(tmp_path).deploy.score == min(scores)
        with pytest.raises(InputError, match='no running average'):
            average(tmp_path, from_state=True, out=tmp_path / 'state')

    def test_raw_weights_in_another_form_stay_out_of_the_mean(self, tmp_path):
        self.train(tmp_path, num_train_epochs=2)
        for folder in tmp_path.glob('checkpoint-*'):
            for name in ('pytorch_model_fsdp.bin', 'pytorch_model.bin', 'tf_model.h5'):
                torch.save(load_file(folder / 'model.safetensors'), folder / name)
        mmavg('average', tmp_path, '--last', 2, '-o', tmp_path / 'mean')
        names = {path.name for path in tmp_path.glob('mean/*')}
        assert names == {'config.json', 'model.safetensors', 'mmavg.json'}

    @pytest.mark.parametrize('kind', ['gpt2', 'vit', 'LoRA', 'named LoRA'])
    def test_a_stored_average_gets_the_keys_of_the_saved_weights(self, tmp_path, kind):
        from mmavg.huggingface import auto_average

        model = self.tiny.vit() if kind == 'vit' else self.tiny.gpt2()
        if 'LoRA' in kind:
            peft = pytest.importorskip('peft')
            lora = peft.LoraConfig(
                target_modules=['c_attn'], modules_to_save=['ln_f'], fan_in_fan_out=True
            )
            model = peft.get_peft_model(model, lora, 'task' if 'named' in kind else 'default')
        rows = dict(train_dataset=self.tiny.rows_for(model), eval_dataset=None)
        trainer = self.on.trainer_in(
            tmp_path, model, rows, label_names=['labels'], eval_strategy='no'
        )
        auto_average(trainer, method=Uniform())
        trainer.train()
        mmavg('average', tmp_path, '--from-state', '-o', tmp_path / 'state')
        folders = tmp_path / 'state', tmp_path / '_mmavg/swa_model_24'
        assert_same(*(load_file(next(each.rglob('*.safetensors'))) for each in folders))

    def test_runs_stand_side_by_side(self, tmp_path, capsys):
        scores = {
            rate: min(self.train(tmp_path / str(rate), learning_rate=rate)) for rate in (1e-3, 0.1)
        }
        found = report(*(tmp_path / str(rate) for rate in scores))
        assert [each['score'] for each in found.runs] == [scores[0.1], scores[1e-3]]
        assert 'learning_rate' not in str(found) and 'checkpoint-' in str(found)


@pytest.mark.parametrize('name', ['lightning', 'transformers'])
def test_a_run_with_mmavg_gives_its_scores_and_stored_averages(tmp_path, monkeypatch, name):
    host, folder = host_named(name), tmp_path / 'run'
    if name == 'lightning':
        from support import on_lightning as on

        keeping_all = lambda path, saver=on.ModelCheckpoint: saver(path, save_top_k=-1)  # noqa: E731
        monkeypatch.setattr(on, 'ModelCheckpoint', keeping_all)
    else:
        from support import on_transformers as on

        settings = {**on.settings_of(), 'save_total_limit': None}
        monkeypatch.setattr(on, 'settings_of', lambda: settings)
    outcome = host.train(folder)
    assert report(folder).deploy == outcome.best

    def made(**how):
        result = average(
            folder, out=tmp_path / f'out{".ckpt" * (name == "lightning")}', force=True, **how
        )
        return result, snapshot(host.open(result.path))

    regular = snapshot(host.open(next(folder.rglob('swa_model_*'))))
    assert_same(made(from_state=True)[1], regular)
    assert_close(made(sigma_rel=0.05)[1], regular, 1e-4)
    scores = [loss_of(host.open(path)) for path in made(best=2)[0].sources]
    assert sorted(scores) == pytest.approx(sorted(outcome.raw_scores)[:2])


@pytest.mark.parametrize('name', ['loop', 'lightning', 'transformers'])
def test_several_runs_stand_for_their_best_files(tmp_path, name):
    host = host_named(name)
    bests = [host.train(tmp_path / str(epochs), epochs=epochs).best for epochs in (1, 4)]
    out = tmp_path / f'mean{os.path.splitext(bests[0].path)[1]}'
    mmavg('average', tmp_path / '1', tmp_path / '4', '-o', out)
    assert_close(snapshot(host.open(out)), mean_of(*(snapshot(host.open(b.path)) for b in bests)))


def test_files_that_tell_no_order_are_not_given_one(tmp_path, capsys):
    paths = [tmp_path / f'model-{score}.pt' for score in (0.53, 0.41, 0.47)]
    for path in paths:
        torch.save({'model': Net().state_dict(), 'optimizer': sgd(Net()).state_dict()}, path)
    assert 'which is the newest' in error_of(
        capsys, 'average', *paths, '--last', 2, '-o', tmp_path / 'a.pt'
    )
    assert 'no checkpoints' in error_of(
        capsys, 'average', tmp_path, '--last', 2, '-o', tmp_path / 'a.pt'
    )
    mmavg('average', *paths, '-o', tmp_path / 'a.pt')
    assert_same(torch.load(tmp_path / 'a.pt')['model'], snapshot(Net()))


@pytest.mark.parametrize('naming', ['epoch_{}', 'step_{}', None])
def test_accelerate_s_states(tmp_path, naming):
    accelerate = pytest.importorskip('accelerate')
    accelerate.state.AcceleratorState._reset_state(True)
    project = accelerate.utils.ProjectConfiguration(
        str(tmp_path), automatic_checkpoint_naming=not naming
    )
    accelerator, states = accelerate.Accelerator(cpu=True, project_config=project), []
    net, optimizer = accelerator.prepare(model := Net(), sgd(model))
    averager = Averager(
        net, lambda each: {'loss': loss_of(each)}, tmp_path / 'ours', method=Uniform()
    )
    accelerator.register_for_checkpointing(averager)
    for epoch in range(11):
        train_an_epoch(net, optimizer, averager.step)
        accelerator.save_state(naming and tmp_path / naming.format(epoch))
        states.append(snapshot(net))
    averager.finish()
    mmavg('average', tmp_path, '--last', 2, '-o', tmp_path / 'mean')
    accelerate.load_checkpoint_in_model(opened := Net(), tmp_path / 'mean')
    assert_close(snapshot(opened), mean_of(*states[-2:]))
    assert {path.name for path in tmp_path.glob('mean/*')} == {'model.safetensors', 'mmavg.json'}
    mmavg('average', tmp_path, '--from-state', '-o', tmp_path / 'state')
    expected = torch.load(tmp_path / 'ours/swa_model_44.pth')['state_dict']
    torch.testing.assert_close(load_file(tmp_path / 'state/model.safetensors'), dict(expected))
    best = search(Scorer(Net(), lambda each: {'loss': loss_of(each)}), tmp_path).deploy
    accelerate.load_checkpoint_in_model(opened, export(tmp_path, tmp_path / 'shipped').path)
    assert loss_of(opened) == best.score <= loss_of(net)


@pytest.mark.parametrize('form', ['model', 'shards', 'pipeline'])
def test_diffusers_folders(tmp_path, form):
    diffusers = pytest.importorskip('diffusers')
    blocks = dict(down_block_types=['DownBlock2D'], up_block_types=['UpBlock2D'])
    unet = diffusers.UNet2DModel(
        4, block_out_channels=[4], norm_num_groups=2, add_attention=False, **blocks
    )
    whole = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()) if form == 'pipeline' else unet
    states = []
    for name in 'ab':
        for parameter in unet.parameters():
            parameter.data += 0.01 * torch.randn_like(parameter)
        whole.save_pretrained(
            tmp_path / name, **dict(max_shard_size=4000) if form == 'shards' else {}
        )
        states.append(snapshot(unet))
    mmavg('average', tmp_path / 'a', tmp_path / 'b', '-o', tmp_path / 'mean')
    mmavg('export', tmp_path / 'mean', '-o', tmp_path / 'shipped')
    opened = type(whole).from_pretrained(tmp_path / 'shipped')
    assert_close(snapshot(opened.unet if form == 'pipeline' else opened), mean_of(*states))


@pytest.mark.parametrize('has_ema', [False, True])
def test_timm_s_checkpoints(tmp_path, has_ema):
    utils = pytest.importorskip('timm.utils')
    from timm.models import load_checkpoint

    optimizer, states, scores = sgd(net := Net()), [], []
    ema = utils.ModelEmaV3(net, decay=0.5) if has_ema else None
    arguments = argparse.Namespace(model='net', eval_metric='loss', epochs=11)
    saver = utils.CheckpointSaver(
        net,
        optimizer,
        arguments,
        ema,
        checkpoint_dir=str(tmp_path),
        decreasing=True,
        max_history=20,
    )
    for epoch in range(11):
        train_an_epoch(net, optimizer, lambda: has_ema and ema.update(net))
        states.append(snapshot(net))
        scores.append(loss_of(ema.module if has_ema else net))
        utils.update_summary(epoch, {'loss': 1}, {'loss': scores[-1]}, tmp_path / 'summary.csv')
        saver.save_checkpoint(epoch, scores[-1])
    found = report(tmp_path)
    assert [row['score'] for row in found.validations] == scores and found.status == 'finished'
    load_checkpoint(opened := Net(), export(tmp_path, tmp_path / 'out/model.pth').path)
    assert loss_of(opened) == found.deploy.score == min(scores)
    load_checkpoint(opened, average(tmp_path, last=2, out=tmp_path / 'out/mean.pth.tar').path)
    assert_close(snapshot(opened), mean_of(*states[-2:]))
    best = search(Scorer(Net(), lambda each: {'loss': loss_of(each)}), tmp_path).deploy
    load_checkpoint(opened, best.path)
    assert loss_of(opened) == best.score <= min(scores)


def test_a_model_s_subfolders_are_kept_and_averaged(tmp_path):
    library = pytest.importorskip('sentence_transformers')
    from support.tiny_transformers import sentence_model

    model, states = sentence_model(tmp_path / 'base'), []
    for name in 'ab':
        for parameter in model.parameters():
            parameter.data += 0.003 * torch.randn_like(parameter)
        model.save_pretrained(str(tmp_path / name))
        states.append(snapshot(model))
    mmavg('average', tmp_path / 'a', tmp_path / 'b', '-o', tmp_path / 'mean')
    mmavg('export', tmp_path / 'mean', '-o', tmp_path / 'shipped')
    assert_close(snapshot(library.SentenceTransformer(str(tmp_path / 'shipped'))), mean_of(*states))
    shutil.rmtree(tmp_path / 'a/2_Dense')
    with pytest.raises(InputError, match='2_Dense.*no value'):
        average(tmp_path / 'a', tmp_path / 'b', out=tmp_path / 'other')
