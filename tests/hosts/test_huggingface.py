"""What is particular to the Hugging Face Trainer. test_contract.py has the promises."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import reference
from support.commands import error_of, mmavg
from support.hosts import column
from support.plain import loss_of, points, snapshot
from support.reference import assert_close, assert_same
from torch.optim.optimizer import register_optimizer_step_post_hook

from mmavg import InputError, Uniform, export, report

transformers = pytest.importorskip('transformers')
from support.on_transformers import Config, Model, trainer_in  # noqa: E402
from support.tiny_transformers import gpt2, rows_for, vit  # noqa: E402

from mmavg.huggingface import auto_average  # noqa: E402


def trainer_of(model, folder, **settings):
    rows = rows_for(model)
    data = dict(train_dataset=rows[:32], eval_dataset=rows[32:40])
    return trainer_in(folder, model, data, label_names=['labels'], **settings)


@pytest.mark.parametrize('make', [gpt2, vit])
def test_the_model_ends_as_the_best_file_s_weights(tmp_path, make):
    trainer = trainer_of(make(), tmp_path, load_best_model_at_end=True)
    averaging = auto_average(trainer)
    trainer.train()
    opened = type(trainer.model).from_pretrained(averaging.best.path)
    assert_same(snapshot(trainer.model), snapshot(opened))
    assert trainer.evaluate()['eval_loss'] == averaging.best.score <= trainer.state.best_metric


def test_a_lora_run_holds_and_writes_its_adapter_alone(tmp_path):
    peft = pytest.importorskip('peft')
    lora = peft.LoraConfig(r=2, target_modules=['c_attn'], fan_in_fan_out=True)
    trainer = trainer_of(peft.get_peft_model(gpt2(), lora), tmp_path / 'run', learning_rate=3)
    averaging = auto_average(trainer)
    trainer.train()
    state = torch.load(tmp_path / 'run/checkpoint-16/mmavg_state.pt')['mmavg'][0]['swa_']
    assert {'lora' in key for key in state['average'].keys() - {'n_averaged'}} == {True}
    mmavg('export', tmp_path / 'run', '-o', tmp_path / 'adapter')
    for folder in (averaging.best.path, tmp_path / 'adapter'):
        opened = peft.PeftModel.from_pretrained(gpt2(), folder)
        assert (
            trainer_of(opened, tmp_path / 'check').evaluate()['eval_loss'] == averaging.best.score
        )
    averaging.load_best()
    assert trainer.evaluate()['eval_loss'] == averaging.best.score


@pytest.mark.parametrize('hold_lr, share', [(True, 0.5), (1, 1)])
def test_the_rate_is_held_after_its_warm_up(tmp_path, hold_lr, share):
    settings = dict(lr_scheduler_type='cosine', warmup_steps=2, logging_steps=1)
    trainer = trainer_in(tmp_path, **settings)
    auto_average(trainer, hold_lr=hold_lr)
    trainer.train()
    rates = column(trainer.state.log_history, 'learning_rate')
    assert rates == pytest.approx([share * rate for rate in (0, 0.15, *[0.3] * 14)])
    auto_average(trainer := trainer_in(tmp_path, num_train_epochs=5, **settings))
    with pytest.raises(InputError, match='was trained with hold_lr'):
        trainer.train(resume_from_checkpoint=True)


@pytest.mark.parametrize(
    'make',
    [
        lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1),
        lambda optimizer: transformers.get_cosine_schedule_with_warmup(optimizer, 2, 16),
    ],
    ids=['steps', 'cosine'],
)
def test_a_subclass_s_own_decay_is_held_too(tmp_path, make):
    def create_scheduler(*arguments, **keywords):
        trainer.lr_scheduler = make(trainer.optimizer)

    (trainer := trainer_in(tmp_path)).create_scheduler = create_scheduler
    auto_average(trainer, hold_lr=True)
    assert rates_used_by(trainer)[2:] == pytest.approx([0.15] * 14)


def rates_used_by(trainer):
    used = []
    with register_optimizer_step_post_hook(lambda o, *_: used.append(o.param_groups[0]['lr'])):
        trainer.train()
    return used


def test_trainers_can_share_their_arguments(tmp_path):
    arguments = trainer_in(tmp_path, lr_scheduler_type='linear', num_train_epochs=1).args
    before = arguments.to_dict()
    for _ in range(2):
        trainer = transformers.Trainer(
            Model(Config()), arguments, None, points('train'), points('val')
        )
        auto_average(trainer, hold_lr=0.5)
        assert rates_used_by(trainer) == pytest.approx([0.15] * 4)
    assert arguments.to_dict() == before


def test_the_key_is_the_trainer_s(tmp_path):
    trainer = trainer_in(tmp_path, metric_for_best_model='loss', greater_is_better=True)
    averaging = auto_average(trainer)
    trainer.train()
    assert report(tmp_path).rule == 'greater' and averaging.best.score >= trainer.state.best_metric


@pytest.mark.parametrize('while_training', [False, True])
def test_nothing_of_ours_is_pushed_to_a_hub(tmp_path, monkeypatch, while_training):
    from huggingface_hub.utils import filter_repo_objects

    pushed = []

    def upload_folder(folder_path, ignore_patterns, **_):
        paths = (
            each.relative_to(folder_path).as_posix() for each in Path(folder_path).rglob('*.*')
        )
        pushed.append(set(filter_repo_objects(paths, ignore_patterns=ignore_patterns)))

    hub = SimpleNamespace(upload_folder=upload_folder)
    monkeypatch.setattr('transformers.trainer.hf_api', lambda: hub, raising=False)
    monkeypatch.setattr('transformers.trainer.upload_folder', upload_folder, raising=False)
    for _ in range(2):  # The second run sets the first one's files aside.
        trainer = trainer_in(tmp_path)
        trainer.args.push_to_hub = while_training  # Only now, so that no repository is made.
        trainer.hub_model_id, trainer.push_in_progress = 'user/model', None
        trainer._push_from_checkpoint = trainer.create_model_card = lambda *_, **__: None
        averaging = auto_average(trainer)
        trainer.train()
    assert not pushed and report(tmp_path).deploy == averaging.best
    trainer.push_to_hub()
    assert pushed == [{'config.json', 'model.safetensors', 'training_args.bin'}]
    assert export(tmp_path, tmp_path / 'shipped').source == averaging.best.path


def test_the_best_file_reaches_tensorboard(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    averaging = auto_average(trainer := trainer_in(tmp_path, report_to='tensorboard'))
    trainer.train()
    events = EventAccumulator(str(next(tmp_path.rglob('events.*')).parent)).Reload()
    assert events.Scalars('train/verdict/score')[0].value == pytest.approx(averaging.best.score)
    assert len(events.Scalars('eval/swa_loss')) == 4
    (file,) = events.Tensors('verdict/file/text_summary')
    assert file.tensor_proto.string_val == [averaging.best.path.encode()]


def test_what_cannot_work_is_refused_at_once(tmp_path, monkeypatch):
    with pytest.raises(InputError, match='would keep raw weights for an averaged score'):
        auto_average(trainer_in(tmp_path, metric_for_best_model='swa_loss'))
    (trainer := trainer_in(tmp_path)).args.optim = 'galore_adamw_layerwise'
    with pytest.raises(InputError, match='layerwise optimizer'):
        auto_average(trainer, hold_lr=True)
    monkeypatch.setattr(transformers.Trainer, 'save_model', lambda self, output_dir: None)
    with pytest.raises(InputError, match='lacks a part'):
        auto_average(trainer)


def test_a_run_without_mmavg_is_averaged_in_the_order_of_its_steps(tmp_path):
    trainer_in(tmp_path, save_total_limit=None, num_train_epochs=3).train()
    mmavg('average', tmp_path, '--last', 2, '-o', tmp_path / 'mean')
    states = [snapshot(Model.from_pretrained(tmp_path / f'checkpoint-{n}')) for n in (8, 12)]
    opened = Model.from_pretrained(tmp_path / 'mean')
    assert_close(snapshot(opened), reference.combine(states, [0.5, 0.5]))
    assert loss_of(opened.net) > 0 and not (tmp_path / 'mean/optimizer.pt').exists()


def test_sharded_folders_are_averaged_into_one(tmp_path):
    model, states = gpt2(), []
    for step in (9, 10, 11):
        for parameter in model.parameters():
            parameter.data += 0.005 * torch.randn_like(parameter)
        model.save_pretrained(tmp_path / f'checkpoint-{step}', max_shard_size=1000)
        states.append(snapshot(model))
    mmavg('average', tmp_path, '--last', 2, '-o', tmp_path / 'mean')
    assert len(list(tmp_path.glob('mean/*.safetensors'))) > 2
    opened = type(model).from_pretrained(tmp_path / 'mean')
    assert_close(snapshot(opened), reference.combine(states[1:], [0.5, 0.5]))


def mirrored(split):
    return [dict(each, y=-each['y']) for each in points(split)]


def test_a_fold_ends_as_its_own_best_weights(tmp_path):
    ends, bad = [], dict(train_dataset=mirrored('train'))
    for folder, data in (('both', {}), ('both', bad), ('alone', bad)):
        trainer = trainer_in(tmp_path / folder, objects=data, load_best_model_at_end=True)
        auto_average(trainer)
        trainer.train()
        ends.append(trainer.evaluate()['eval_loss'])
    assert ends[0] < ends[1] == ends[2]


def test_the_trainer_s_best_from_before_mmavg_competes(tmp_path):
    trainer_in(tmp_path, load_best_model_at_end=True, num_train_epochs=2).train()
    overfitting = dict(objects=dict(train_dataset=mirrored('train')), load_best_model_at_end=True)
    averaging = auto_average(trainer := trainer_in(tmp_path, **overfitting))
    trainer.train(resume_from_checkpoint=True)
    assert averaging.best.step <= 8 and averaging.best.weights == 'raw'
    assert trainer.evaluate()['eval_loss'] == trainer.state.best_metric == averaging.best.score


def scoring(name):
    """Settings with which the Trainer logs the negative loss under that name."""

    class Predicting(Model):
        def forward(self, x, y):
            return {**super().forward(x, y), 'errors': self.net(x, y)}

    def compute_metrics(found):
        return {name: -float(found.predictions.mean())}

    return dict(model=Predicting(Config()), objects=dict(compute_metrics=compute_metrics))


def test_a_key_of_no_known_direction_takes_the_trainer_s(tmp_path):
    trainer = trainer_in(tmp_path, **scoring('pearson'), greater_is_better=True)
    averaging = auto_average(trainer, metric='pearson')
    trainer.train()
    assert (report(tmp_path).key, report(tmp_path).rule) == ('eval_pearson', 'greater')
    assert averaging.best.score >= max(column(trainer.state.log_history, 'eval_pearson'))


def test_a_mistyped_key_is_an_error_at_the_first_validation(tmp_path):
    auto_average(trainer := trainer_in(tmp_path, **scoring('accuracy')), metric='acuracy')
    with pytest.raises(InputError, match='does not name one metric.*eval_accuracy'):
        trainer.train()
    assert trainer.state.global_step == 4


def test_adapters_of_another_scale_are_not_averaged(tmp_path, capsys):
    peft = pytest.importorskip('peft')
    for alpha in (8, 32):
        lora = peft.LoraConfig(lora_alpha=alpha, target_modules=['c_attn'], fan_in_fan_out=True)
        peft.get_peft_model(gpt2(), lora).save_pretrained(tmp_path / str(alpha))
    line = error_of(capsys, 'average', tmp_path / '8', tmp_path / '32', '-o', tmp_path / 'mean')
    assert 'lora_alpha: 8 and 32' in line and not (tmp_path / 'mean').exists()


def test_the_state_and_the_card_are_of_the_loaded_weights(tmp_path):
    class Wobble(transformers.TrainerCallback):  # So that the average wins.
        def on_step_end(self, args, state, control, model, **_):
            model.net.head.bias.data += (state.global_step % 4 == 0) * (-1) ** (
                state.global_step // 4
            )

    trainer = trainer_in(tmp_path, objects=dict(callbacks=[Wobble()]), load_best_model_at_end=True)
    averaging = auto_average(trainer, method=Uniform())
    trainer.train()
    best, state = averaging.best, trainer.state
    assert best.weights == 'swa_' and loss_of(trainer.model.net) == pytest.approx(best.score)
    assert (state.best_model_checkpoint, state.best_metric) == (best.path, best.score)
    assert state.best_global_step == best.step and any(tmp_path.glob('checkpoint-*'))
    trainer.create_model_card()
    assert f'- Loss: {best.score:.4f}\n' in (tmp_path / 'README.md').read_text()
    assert len(column(state.log_history, 'eval_loss')) == 4


def test_early_stopping_can_follow_the_average(tmp_path):
    def epochs_of(**settings):
        stopping = dict(callbacks=[transformers.EarlyStoppingCallback(2, 99)])
        trainer = trainer_in(
            tmp_path, None, stopping, num_train_epochs=9, metric_for_best_model='loss'
        )
        auto_average(trainer, method=Uniform(), begin=8, **settings)
        return trainer.train().global_step / 4

    # The average is first scored at epoch 3. No later score is better by that threshold.
    assert (epochs_of(), epochs_of(stop_on_average=True)) == (3, 5)
    auto_average(trainer := trainer_in(tmp_path), stop_on_average=True)
    with pytest.raises(InputError, match='needs an EarlyStoppingCallback'):
        trainer.train()


@pytest.mark.parametrize('fails', [False, True])
def test_without_an_eval_set_the_refresh_goes_through_compute_loss(tmp_path, fails):
    class Renaming(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            assert torch.is_grad_enabled() or not fails
            return model(x=inputs['features'], y=inputs['y'])['loss']

    arguments = trainer_in(tmp_path, eval_strategy='no', remove_unused_columns=False).args
    rows = [dict(features=each['x'], y=each['y']) for each in points('train')]
    averaging = auto_average(trainer := Renaming(Model(Config()), arguments, train_dataset=rows))
    trainer.train()
    net = Model.from_pretrained(averaging.best.path).net
    mean = net.stem(torch.stack([each['features'] for each in rows])).mean(0)
    assert averaging.best.weights == 'swa_'
    assert torch.allclose(net.norm.running_mean, mean, atol=1e-6) != fails


def test_a_disk_that_fills_inside_safetensors_is_an_error_once_the_training_is_over(tmp_path):
    from safetensors import SafetensorError

    def no_space(*arguments, **keywords):
        raise SafetensorError('Error while serializing: No space left on device')

    auto_average(trainer := trainer_in(tmp_path, save_strategy='no'))
    trainer.model.save_pretrained = no_space
    with pytest.raises(OSError, match='No space left'):
        trainer.train()
    assert trainer.state.global_step == 16


def test_the_trainer_s_earlier_best_stays_although_it_cannot_be_copied(tmp_path, monkeypatch):
    trainer_in(tmp_path, load_best_model_at_end=True, num_train_epochs=2).train()
    overfitting = dict(objects=dict(train_dataset=mirrored('train')), load_best_model_at_end=True)
    averaging = auto_average(trainer := trainer_in(tmp_path, **overfitting))
    monkeypatch.setattr('mmavg.training.folder_weights.read_weights', lambda path: 1 / 0)
    trainer.train(resume_from_checkpoint=True)
    assert averaging.best.path == trainer.state.best_model_checkpoint and averaging.best.step <= 8
    assert trainer.evaluate()['eval_loss'] == averaging.best.score
