from importlib.util import find_spec
from pathlib import Path

import pytest
from mmengine.config import Config
from support import reference
from support.reference import assert_close
from support.runs import Case, averaged, build, load, log_text, toy_config
from support.toy import Toy


def train(folder, loop, hook, **settings):
    runner = build(toy_config(folder, loop, custom_hooks=[hook], **settings), model=Toy(tied=False))
    runner.train()
    return runner


def assert_matches_stock(tmp_path, loop, line, **settings):
    train(tmp_path / 'stock', loop, {**line, 'type': 'EMAHook'}, **settings)
    train(tmp_path / 'ours', loop, {**line, 'type': 'mmavg.EMAHook'}, **settings)
    stock = load(Case('ema', loop, tmp_path / 'stock').checkpoint(6))['state_dict']
    ours = averaged(Case('ema', loop, tmp_path / 'ours').file(6))['state_dict']
    # MMEngine leaves this counter at its first value when it averages buffers.
    del stock['norm.num_batches_tracked'], ours['norm.num_batches_tracked']
    assert_close(ours, stock)


@pytest.mark.parametrize(
    'line',
    [
        dict(momentum=0.0002),
        dict(ema_type='ExponentialMovingAverage'),
        dict(momentum=0.2),
        dict(momentum=0.2, update_buffers=True, strict_load=True),
        dict(momentum=0.2, update_buffers=True, interval=5),
        dict(momentum=0.2, begin_iter=1),
        dict(momentum=0.2, begin_iter=7),
        dict(ema_type='MomentumAnnealingEMA', momentum=0.1, gamma=2),
        dict(ema_type='MomentumAnnealingEMA', gamma=3, interval=2, update_buffers=True),
        dict(ema_type='StochasticWeightAverage', begin_iter=3),
    ],
    ids=str,
)
def test_matches_mmengine(tmp_path, line):
    assert_matches_stock(tmp_path, 'epoch' if 'begin_iter' in line else 'iter', line)


@pytest.mark.parametrize('epoch', [1, 3, 6])
def test_begin_epoch_matches_mmengine(tmp_path, epoch):
    assert_matches_stock(tmp_path, 'epoch', dict(momentum=0.2, begin_epoch=epoch))


@pytest.mark.det
def test_the_hook_line_of_every_stock_mmdet_config_matches(tmp_path):
    configs = Path(find_spec('mmdet').origin).parent / '.mim/configs'
    paths = [path for path in configs.rglob('*.py') if "'EMAHook'" in path.read_text()]
    assert len(paths) == 11
    loaded = (Config.fromfile(str(path), import_custom_modules=False) for path in paths)
    hooks = (hook for cfg in loaded for hook in cfg.custom_hooks)
    lines = {str(hook): hook for hook in hooks if hook['type'] == 'EMAHook'}
    for index, line in enumerate(lines.values()):
        assert_matches_stock(tmp_path / str(index), 'epoch', line, default_scope='mmdet')
    fast = dict(ema_type='ExpMomentumEMA', momentum=0.1, gamma=5, interval=2, update_buffers=True)
    assert_matches_stock(tmp_path, 'epoch', fast, default_scope='mmdet')


@pytest.mark.parametrize(
    'line',
    [dict(momentum=0.2), dict(ema_type='MomentumAnnealingEMA', gamma=3, interval=2)],
    ids=str,
)
def test_a_stock_run_is_resumed_with_its_average(tmp_path, loop, line):
    stock, ours = Case('ema', loop, tmp_path / 'stock'), Case('ema', loop, tmp_path / 'ours')
    line = dict(line, update_buffers=True)
    train(stock.folder, loop, dict(line, type='EMAHook'))
    resume = dict(resume=True, load_from=str(stock.checkpoint(3)))
    train(ours.folder, loop, dict(line, type='mmavg.EMAHook'), **resume)
    expected, actual = load(stock.checkpoint(6))['state_dict'], averaged(ours.file(6))['state_dict']
    del expected['norm.num_batches_tracked'], actual['norm.num_batches_tracked']
    assert_close(actual, expected)


@pytest.mark.parametrize('interval', [1, 2, 3])
def test_half_life_is_in_iterations_whatever_the_interval(tmp_path, loop, interval):
    hook = dict(type='mmavg.EMAHook', half_life=6, interval=interval, mode='state_dict')
    states = train(tmp_path, loop, hook).recorder.states
    samples = [states[iteration] for iteration in range(1, 25, interval)]
    profile = reference.exponential(len(samples), 1 - 0.5 ** (interval / 6))
    file = averaged(Case('ema', loop, tmp_path).file(6))
    assert_close(file['state_dict'], reference.combine(samples, profile))


@pytest.mark.parametrize(
    'momentum, advice',
    [(0.999, 'set momentum=0.001'), (0.0002, 'Leave out'), (0.12, 'make up 5%'), (0.125, None)],
)
def test_a_useless_momentum_is_pointed_out_at_the_start(tmp_path, momentum, advice):
    runner = train(tmp_path, 'iter', dict(type='mmavg.EMAHook', momentum=momentum))
    start = log_text(runner).partition('(train)')[0]
    assert advice in start if advice else 'WARNING - EMAHook' not in start
