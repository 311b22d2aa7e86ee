import json
import shutil
from itertools import accumulate

import pytest
from support import FIXTURES
from support.commands import as_json, error_of, mmavg, saved
from support.runs import averaged, build, toy_config
from support.toy import At
from torch.optim.optimizer import register_optimizer_step_post_hook

from mmavg import add_swa_phase
from mmavg import hold_lr as held

WARM_UP = dict(type='LinearLR', start_factor=0.25, by_epoch=False, end=4)
WARM, HELD = [0.025, 0.05, 0.075, 0.1], [0.1] * 4
STEPS = dict(type='MultiStepLR', milestones=[1, 2])
SCHEDULES = {
    'none': (None, HELD),
    'steps': ([WARM_UP, STEPS], WARM),
    'poly alone': (dict(type='PolyLR', by_epoch=False, eta_min=0.001), HELD),
    'cosine, then flat': (
        [
            WARM_UP,
            dict(type='CosineAnnealingLR', begin=1, end=2, convert_to_iter_based=True),
            dict(type='ConstantLR', factor=0.5, begin=2, end=3),
        ],
        WARM,
    ),
    'linear decay': ([WARM_UP, dict(type='LinearLR', start_factor=1, end_factor=0.1)], WARM),
    'flat warm-up': (
        [dict(type='ConstantLR', factor=0.5, by_epoch=False, end=3), STEPS],
        [0.05, 0.05, 0.1, 0.1],
    ),
    'by its parameter': (dict(type='StepParamScheduler', param_name='lr', step_size=1), HELD),
    'plateau': (dict(type='ReduceOnPlateauLR', monitor='toy/mAP', patience=0), HELD),
}


def rates_of(cfg):
    runner = build(cfg)
    runner.train()
    return [groups[0] for groups in runner.recorder.rates]


@pytest.mark.parametrize('name', SCHEDULES)
def test_the_warm_up_stays_and_half_the_peak_is_then_held(tmp_path, name):
    schedule, first_epoch = SCHEDULES[name]
    cfg = held(toy_config(tmp_path, epochs=3, param_scheduler=schedule))
    assert rates_of(cfg) == pytest.approx([rate / 2 for rate in first_epoch + HELD * 2])


@pytest.mark.parametrize(
    'schedule',
    [
        dict(type='ConstantLR', factor=0.1, end=99),
        dict(type='LinearLR', start_factor=0.5, end_factor=0.1),
        [dict(type='ConstantLR', factor=0.1, end=99), WARM_UP, STEPS],
        dict(type='MultiStepLR', milestones=[0, 2]),
        dict(type='OneCycleLR', eta_max=0.2, by_epoch=False),
        dict(
            type='CosineRestartLR',
            periods=[4, 8],
            restart_weights=[1, 1],
            eta_min=0,
            by_epoch=False,
        ),
        [STEPS, dict(type='CosineAnnealingMomentum', eta_min=0.1)],
    ],
    ids=str,
)
def test_any_schedule_is_held_at_its_highest_rate_so_far(tmp_path, schedule):
    cfg = toy_config(tmp_path, epochs=3, param_scheduler=schedule)
    peaks = list(accumulate(rates_of(cfg), max))
    assert rates_of(held(cfg, 0.25)) == pytest.approx([peak / 4 for peak in peaks])


@pytest.mark.parametrize('priority', [9, 'NORMAL'])
def test_a_rate_that_a_hook_sets_is_held_too(tmp_path, priority):
    used, shares = [], [0.5, 1, 0.5, 0.1]

    def set_rate(runner):
        runner.optim_wrapper.optimizer.param_groups[0]['lr'] = 0.2 * shares[runner.iter]

    setter = At('before_train_iter', set_rate, priority=priority)
    with register_optimizer_step_post_hook(lambda o, *_: used.append(o.param_groups[0]['lr'])):
        build(held(toy_config(tmp_path, epochs=1)), setter).train()
    assert used == pytest.approx([0.05, 0.1, 0.1, 0.1])


def test_a_fraction_of_the_peak_is_held_and_resumed(tmp_path, capsys):
    cfg = toy_config(tmp_path / 'run', epochs=2, param_scheduler=[WARM_UP, STEPS])
    assert rates_of(held(held(cfg, 0.25))) == pytest.approx([rate / 4 for rate in WARM + HELD])
    config = saved(cfg, tmp_path / 'config.py')
    mmavg('train', config, '--hold-fraction', 0.25)
    resume = ('train', config, '--resume')
    assert '--hold-fraction 0.25' in error_of(capsys, *resume, '--hold-fraction', 0.5)
    assert 'up to 1' in error_of(capsys, 'train', config, '--hold-fraction', 2)


def test_an_swa_phase_still_follows(tmp_path):
    cfg = toy_config(tmp_path, epochs=2, param_scheduler=SCHEDULES['poly alone'][0])
    rates = rates_of(held(add_swa_phase(cfg, 1, lr=0.02), 1))
    assert rates[:9] == pytest.approx([0.1] * 8 + [0.02])


@pytest.mark.parametrize('policy', ['cyclic', 'constant'])
def test_an_swa_phase_without_a_rate_goes_on_from_the_constant_one(tmp_path, policy):
    cfg = toy_config(tmp_path, epochs=2, param_scheduler=STEPS)
    rates = rates_of(add_swa_phase(held(cfg), 1, policy=policy))
    assert rates[:9] == pytest.approx([0.05] * 9)
    assert (rates[-1] == pytest.approx(0.05)) == (policy == 'constant')


@pytest.mark.parametrize('loop, key', [('epoch', 'max_epochs'), ('iter', 'max_iters')])
def test_the_flag_averages_and_resumes_from_the_dumped_config(tmp_path, capsys, loop, key):
    folder, decay = tmp_path / 'run', dict(type='ExponentialLR', gamma=0.5, by_epoch=False, begin=4)
    cfg = toy_config(folder, loop, epochs=2, param_scheduler=[WARM_UP, decay])
    mmavg('train', saved(cfg, tmp_path / 'config.py'), '--hold-lr')
    longer = f'train_cfg.{key}={2 * cfg.train_cfg[key]}'
    mmavg('train', folder / 'config.py', '--resume', '--cfg-options', longer)
    logs = sorted(folder.glob('*/*/scalars.json'))
    rows = [json.loads(line) for log in logs for line in log.read_text().splitlines()]
    assert [row['lr'] for row in rows if 'lr' in row] == pytest.approx([0.025] + [0.05] * 7)
    assert as_json(capsys, 'report', folder)['validations'][-1]['weights'] == 'swa_'


@pytest.mark.parametrize(
    'first, then, said',
    [(['--hold-lr'], [], 'with --hold-fraction 0.5'), ([], ['--hold-lr'], 'without a constant')],
)
def test_a_resume_cannot_change_the_flag_but_a_new_start_can(tmp_path, capsys, first, then, said):
    folder = tmp_path / 'run'
    config = saved(toy_config(folder, epochs=2, param_scheduler=STEPS), tmp_path / 'config.py')
    mmavg('train', config, *first)
    before = {path: path.read_bytes() for path in folder.glob('*.pth')}
    assert said in error_of(capsys, 'train', config, '--resume', *then)
    assert {path: path.read_bytes() for path in folder.glob('*.pth')} == before
    start = ('--work-dir', tmp_path / 'new', '--cfg-options', f'load_from={folder}/epoch_2.pth')
    mmavg('train', config, *then, *start)
    assert (tmp_path / 'new/epoch_2.pth').is_file()


def test_a_run_that_a_release_held_at_the_peak_stays_there(tmp_path):
    (folder := tmp_path / 'run').mkdir()
    shutil.copy(FIXTURES / 'format_1/first_defaults/held_epoch_3.pth', folder / 'epoch_3.pth')
    cfg = toy_config(folder, param_scheduler=[dict(type='ExponentialLR', gamma=0.5)])
    mmavg('train', saved(cfg, tmp_path / 'config.py'), '--hold-lr', '--resume')
    rows = map(json.loads, next(folder.glob('*/*/scalars.json')).read_text().splitlines())
    assert [row['lr'] for row in rows if 'lr' in row] == pytest.approx([0.1] * 6)
    assert averaged(folder / 'swa_model_6.pth')['meta']['mmavg']['sampled'] == [1, 24]


def test_a_release_s_held_run_keeps_its_warm_up_its_momentum_and_its_phase(tmp_path):
    released, folder = FIXTURES / 'format_1/first_defaults', tmp_path / 'run'
    others = [dict(type='MultiStepLR', milestones=[4]), dict(type='StepMomentum', step_size=2)]
    cfg = toy_config(folder, param_scheduler=[dict(WARM_UP, end=14), *others])
    flags = ('--hold-lr', '--swa', 2, '--swa-lr', 0.03, '--resume', released / 'phase_epoch_3.pth')
    mmavg('train', saved(cfg, tmp_path / 'config.py'), *flags)
    rows = map(json.loads, next(folder.glob('*/*/scalars.json')).read_text().splitlines())
    expected = json.loads((released / 'phase.json').read_text())
    found = [[row['lr'], row['loss']] for row in rows if 'lr' in row]
    assert found == [pytest.approx(each, rel=1e-4) for each in expected]


def test_a_start_from_a_held_run_s_weights_keeps_its_warm_up(tmp_path):
    settings = dict(epochs=2, param_scheduler=[WARM_UP, STEPS])
    first = toy_config(tmp_path / 'first', default_hooks__checkpoint__save_best='auto', **settings)
    expected = rates_of(held(first))
    (best,) = tmp_path.glob('first/best_*.pth')  # It has no schedulers.
    second = toy_config(tmp_path / 'second', load_from=str(best), **settings)
    assert rates_of(held(second)) == expected == pytest.approx([rate / 2 for rate in WARM + HELD])


@pytest.mark.parametrize('is_resumed', [False, True])
def test_a_group_that_the_warm_up_lowers_is_held_at_half_of_where_it_arrives(tmp_path, is_resumed):
    def warm_up(runner):
        """As in YOLOv5: the biases fall from 0.1 to 0.01, while the weights rise to that."""
        for group, first in zip(runner.optim_wrapper.optimizer.param_groups, (0.0, 0.1)):
            group['lr'] = first + (0.01 - first) * min(1, runner.iter / 6)

    def train(epochs, resume):
        settings = dict(optim_wrapper__optimizer__lr=0.01, optim_wrapper__paramwise_cfg={'a': 1})
        cfg = held(toy_config(tmp_path, epochs=epochs, resume=resume, **settings))
        runner = build(cfg, At('before_train_iter', warm_up, priority=9))
        runner.train()
        return runner.recorder.rates

    if is_resumed:
        train(1, resume=False)
    rates = train(3, is_resumed)
    assert rates[-1][:2] == pytest.approx([0.005, 0.005])
