"""Set-ups that are refused before the first iteration."""

import pytest
import torch
from support.runs import Case, build, toy_config
from support.toy import Toy

import mmavg


def refusal(runner):
    with pytest.raises(ValueError) as caught:
        runner.train()
    assert not runner.recorder.states
    return str(caught.value)


@pytest.mark.parametrize(
    'arguments, message',
    [
        (dict(interval=0), 'interval must'),
        (dict(begin=-1), 'begin must'),
        (dict(begin=1.5), 'begin must'),
        (dict(by_epoch='False'), 'by_epoch must'),
        (dict(prefix='a/b'), 'prefix'),
        (dict(prefix='a\\b'), 'prefix'),
        (dict(prefix=''), 'prefix'),
        (dict(mode='buffers'), "'parameters' or 'state_dict'"),
        (dict(update_bn=True), 'number of batches'),
        (dict(device='gpu'), 'device'),
        (dict(reset_optimizer=True), 'write_back=True'),
        (dict(intervall=2), 'Did you mean interval'),
        (dict(eval_hook=dict(rule='more')), "'greater' or 'less'"),
        (dict(eval_hook=dict(savebest='x')), 'Did you mean save_best'),
        (dict(eval_hook=True), 'eval_hook must'),
        (dict(copy=[1]), 'copy must'),
    ],
)
def test_a_bad_shared_argument_is_named(arguments, message):
    for hook in (mmavg.SWAHook, mmavg.LAWAHook, mmavg.EMAHook, mmavg.AveragingHook):
        with pytest.raises(ValueError, match=message):
            hook(**arguments)


@pytest.mark.parametrize(
    'hook, arguments, message',
    [
        (mmavg.LAWAHook, dict(k=0), 'k must'),
        (mmavg.LAWAHook, dict(min_samples=0), 'min_samples must'),
        (mmavg.SWAHook, dict(interval=2, swa_interval=2), 'interval and swa_interval'),
        (mmavg.SWAHook, dict(eval_hook={}, swa_eval=True), 'eval_hook and swa_eval'),
        (mmavg.EMAHook, dict(momentum=0.1, half_life=9), 'momentum and half_life'),
        (mmavg.EMAHook, dict(half_life=9, sigma_rel=0.1), 'half_life and sigma_rel'),
        (mmavg.EMAHook, dict(begin=1, begin_iter=2), 'begin and begin_iter'),
        (mmavg.EMAHook, dict(mode='parameters', update_buffers=True), 'mode and update_buffers'),
        (mmavg.EMAHook, dict(ema_type='Fancy'), 'ExpMomentumEMA'),
        (mmavg.EMAHook, dict(gamma=5), 'gamma has no meaning'),
        (mmavg.SWAHook, dict(method=mmavg.Uniform()), 'mmavg.AveragingHook'),
        (mmavg.AveragingHook, dict(method=dict(type='Fancy')), 'no method.*Uniform'),
        (mmavg.AveragingHook, dict(method=dict(type='Power', width=1)), 'Wrong arguments'),
        (mmavg.AutoAverageHook, dict(budget=-1), 'budget must'),
        (mmavg.AutoAverageHook, dict(begin=3), 'no argument'),
    ],
)
def test_a_bad_own_argument_is_named(hook, arguments, message):
    with pytest.raises(ValueError, match=message):
        hook(**arguments)


@pytest.mark.parametrize(
    'settings, message',
    [
        (dict(hook=dict(begin=6)), 'Lower begin'),
        (dict(hook=dict(begin=7)), 'Lower begin'),
        (dict(hook=dict(priority='BELOW_NORMAL')), 'before LoggerHook'),
        (dict(hook=dict(device='cuda:99')), 'cuda:99'),
        (dict(hook=dict(eval_hook=dict(save_best='toy/swa_mAP'))), 'without the prefix'),
        (dict(custom_hooks=[dict(type='mmavg.EMAHook')]), "Two hooks have prefix='swa_'"),
        (dict(custom_hooks=[dict(type='mmavg.AveragedEvalHook')]), 'does not run by itself'),
        (dict(default_hooks__checkpoint__save_best='toy/swa_mAP'), 'writes swa_best.pth'),
    ],
)
def test_a_run_that_cannot_work_is_refused(swa, settings, message):
    assert message in refusal(swa.runner(**settings))


def test_epochs_in_an_iteration_based_loop_are_refused(kind, tmp_path):
    runner = Case(kind, 'iter', tmp_path).runner(hook=dict(by_epoch=True))
    assert 'Set by_epoch=False' in refusal(runner)


def test_more_min_samples_than_the_run_takes_are_refused(loop, tmp_path):
    assert 'only 6' in refusal(Case('lawa', loop, tmp_path).runner(hook=dict(min_samples=7)))


def test_a_plateau_on_a_key_that_comes_too_late_is_refused(case):
    plateau = dict(type='ReduceOnPlateauLR', monitor='toy/swa_mAP', rule='greater')
    runner = case.runner(hook=dict(begin=2), param_scheduler=dict(plateau, end=99))
    assert 'does not exist yet' in refusal(runner)


@pytest.fixture
def process_group(tmp_path, monkeypatch):
    monkeypatch.setenv('GLOO_SOCKET_IFNAME', 'lo')
    yield lambda: torch.distributed.init_process_group(
        'gloo', f'file://{tmp_path}/store', world_size=1, rank=0
    )
    torch.distributed.destroy_process_group()


def test_shards_under_a_plain_runner_are_refused(swa, process_group):
    runner = swa.runner()
    process_group()
    fsdp = pytest.importorskip('torch.distributed.fsdp')
    if not hasattr(fsdp, 'fully_shard'):
        pytest.skip('this torch cannot shard on a CPU')
    mesh = torch.distributed.device_mesh.init_device_mesh('cpu', (1,))
    fsdp.fully_shard(runner.model.cpu().head, mesh=mesh)
    assert 'head is sharded' in refusal(runner)


def test_deepspeed_s_strategy_is_refused_with_the_reason(swa):
    cfg = swa.config(runner_type='FlexibleRunner', strategy=dict(type='DeepSpeedStrategy'))
    with pytest.raises(ValueError, match='DeepSpeedStrategy never tells hooks of a checkpoint'):
        mmavg.build_runner(cfg)


def test_deepspeed_parameters_are_refused(swa):
    model = Toy()
    model.head.weight.ds_id = 0  # How ZeRO stage 3 marks what it has partitioned.
    assert 'DeepSpeed' in refusal(swa.runner(model=model))


@pytest.mark.parametrize('name', ['SWAHook', 'LAWAHook', 'EMAHook'])
def test_only_bare_ema_hook_stays_mmengine_s(tmp_path, name):
    runner = build(toy_config(tmp_path, custom_hooks=[dict(type=name)]))
    assert any(type(hook) is getattr(mmavg, name) for hook in runner.hooks) == (name != 'EMAHook')
