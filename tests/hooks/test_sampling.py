"""The numbers: which weights are sampled, and what they add up to."""

import random
import threading

import pytest
import torch
from support import reference
from support.reference import assert_close, assert_same, differs
from support.runs import Case, averaged, averaging_hook, build, load, log_text, toy_config
from support.toy import At, Stop, Toy, snapshot, stop
from torch import nn


def test_every_file_holds_the_closed_form(every_case):
    case, begin = every_case, 2 * (every_case.loop == 'iter')
    states = case.train(hook=dict(begin=begin)).recorder.states
    for epoch in range(begin + 1, 7):
        file = averaged(case.file(epoch))
        assert_close(file['state_dict'], case.expected(states, epoch, begin))
        assert file['meta']['mmavg']['n_averaged'] == len(case.sampled(epoch, begin))


def test_nothing_is_held_before_begin(case):
    held = []
    watch = At(
        'after_train_iter', lambda r: held.append(averaging_hook(r).averaged_model), 8, 'LOW'
    )
    case.train(watch, hook=dict(begin=2))
    assert held == [None]


@pytest.mark.parametrize('share, first', [(0.75, 76), (0.29, 30), (0.999, 100)])
def test_a_share_of_the_run_is_rounded_down(tmp_path, share, first):
    case = Case('swa', 'iter', tmp_path)
    cfg = case.config(
        epochs=25, train_cfg__val_interval=100, default_hooks__checkpoint__interval=-1
    )
    cfg.default_hooks.swa.update(begin=share, interval=1)
    build(cfg).train()
    assert averaged(case.file(25))['meta']['mmavg']['sampled'] == [first, 100]


def test_iteration_samples_wait_for_the_optimizer_step(case):
    hook = dict(by_epoch=False, interval=1)
    case.train(hook=hook, epochs=2, optim_wrapper__accumulative_counts=4)
    info = averaged(case.file(2))['meta']['mmavg']
    assert (info['n_averaged'], info['sampled']) == (2, [4, 8])


def reference_steps(first, interval, last, accumulation):
    steps, waiting = [], False
    for step in range(1, last + 1):
        waiting = waiting or (step >= first and (step - first) % interval == 0)
        if waiting and (step % accumulation == 0 or step == last):
            steps.append(step)
            waiting = False
    return steps


@pytest.mark.parametrize('seed', range(16))
def test_random_settings_and_resume_points_match_a_float64_reference(tmp_path, seed):
    draw = random.Random(seed)
    loop, accumulation = draw.choice(['epoch', 'iter']), draw.choice([1, 1, 2, 3, 5])
    by_epoch = loop == 'epoch' and draw.random() < 0.5
    unit = 4 if by_epoch else 1
    begin, interval = draw.randint(0, 12 // unit), draw.randint(1, 2 if by_epoch else 7)
    k, momentum, sigma = draw.randint(1, 5), draw.uniform(0.1, 0.5), draw.uniform(0.03, 0.28)
    name, own, profile = draw.choice(
        [
            ('SWA', {}, reference.uniform),
            ('LAWA', dict(k=k), lambda n: reference.window(n, k)),
            ('EMA', dict(momentum=momentum), lambda n: reference.exponential(n, momentum)),
            ('EMA', dict(sigma_rel=sigma), lambda n: reference.power(n, sigma)),
        ]
    )
    mode = draw.choice(['parameters', 'state_dict'])
    hook = dict(own, by_epoch=by_epoch, begin=begin, interval=interval, mode=mode)
    states = {}
    for stop_at in [*sorted(draw.sample(range(1, 25), 2)), 99]:
        cfg = toy_config(
            tmp_path, loop, resume=True, optim_wrapper__accumulative_counts=accumulation
        )
        cfg.default_hooks.swa = dict(hook, type=f'mmavg.{name}Hook')
        runner = build(cfg, At('after_train_iter', stop, stop_at))
        try:
            runner.train()
        except Stop:
            assert stop_at <= 24
        states.update(runner.recorder.states)

    first = begin + (1 if name == 'EMA' else interval)
    steps = reference_steps(first, interval, 24 // unit, 1 if by_epoch else accumulation)
    copied = ('running_mean', 'running_var') if mode == 'parameters' else ()
    expected = reference.combine([states[s * unit] for s in steps], profile(len(steps)), copied)
    file = averaged(Case('swa', loop, tmp_path).file(6))
    assert file['meta']['mmavg']['n_averaged'] == len(steps)
    assert_close(file['state_dict'], expected)


class Unusual(Toy):
    def __init__(self):
        super().__init__()
        self.teacher = nn.Parameter(torch.zeros(2), requires_grad=False)
        self.half_teacher = nn.Parameter(torch.ones(2, dtype=torch.bfloat16), requires_grad=False)
        self.register_buffer('rebound', torch.zeros(2))
        self.register_buffer('index', torch.tensor([2**53 + 1]))
        self.register_buffer('mask', torch.tensor([True, False]))
        self.register_buffer('scratch', torch.zeros(1), persistent=False)

    def predict(self, x):
        if self.training:
            self.rebound = self.rebound + 1
            self.index, self.mask, self.scratch = self.index + 2, ~self.mask, torch.zeros(len(x))
        return super().predict(x)


def test_unusual_tensors_are_followed_and_keep_their_dtypes(every_case):
    case = every_case

    def teach(runner):
        runner.model.teacher.add_(1)
        runner.model.half_teacher.add_(1)

    states = case.train(At('after_train_iter', teach), model=Unusual()).recorder.states
    saved, expected = averaged(case.file(6))['state_dict'], case.expected(states)
    assert_close(saved, {**expected, 'half_teacher': expected['half_teacher'].bfloat16()})
    assert torch.equal(saved['index'], states[24]['index'])
    assert [t.dtype for t in saved.values()] == [t.dtype for t in states[24].values()]
    assert saved._metadata == Unusual().state_dict()._metadata
    Unusual().load_state_dict(saved, strict=True)


class WithExtraState(Toy):
    note = 'new'

    def get_extra_state(self):
        return {'note': self.note}

    def set_extra_state(self, state):
        self.note = state['note']


def test_extra_state_reaches_the_file_and_survives_a_resume(case):
    for epochs in (3, 6):
        runner = case.runner(model=WithExtraState(), epochs=epochs, resume=True)
        runner.hooks.remove(runner.recorder)
        runner.model.note = 'trained'
        runner.train()
    fresh, file = WithExtraState(), averaged(case.file(6))
    fresh.load_state_dict(file['state_dict'], strict=True)
    assert fresh.note == 'trained'
    assert file['meta']['mmavg']['n_averaged'] == len(case.sampled())


def test_a_model_that_cannot_be_deep_copied_works(swa):
    model = Toy()
    model.lock = threading.Lock()
    model.head = nn.utils.weight_norm(model.head)
    states = swa.train(model=model).recorder.states
    assert_close(averaged(swa.file(6))['state_dict'], swa.expected(states))


def test_a_compiled_model_works(swa):
    runner = swa.runner(optim_wrapper__optimizer__momentum=0)  # torch 2.1 cannot trace it.
    runner.cfg.compile = dict(backend='eager')
    runner.train()
    assert 'has been "compiled"' in log_text(runner)
    assert_close(averaged(swa.file(6))['state_dict'], swa.expected(runner.recorder.states))


class ConvToy(Toy):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3))

    def predict(self, x):
        self.body[1].eval()
        return super().predict(self.body(x[..., None, None]).flatten(1))


def test_efficient_conv_bn_eval_works(swa):
    runner = swa.runner(model=ConvToy())
    runner.cfg.efficient_conv_bn_eval = ['body']
    runner.train()
    assert 'efficient_conv_bn_eval' in log_text(runner)
    file = averaged(swa.file(6))
    assert_close(file['state_dict'], swa.expected(runner.recorder.states))
    tested = swa.runner(model=ConvToy(), load_from=str(swa.file(6))).test()
    assert tested == pytest.approx(file['meta']['mmavg']['metrics'])


def test_a_non_finite_average_is_never_written(every_case):
    case, bad = every_case, torch.nan if every_case.loop == 'epoch' else torch.inf
    poison = At('after_train_iter', lambda r: r.model.head.bias.data.fill_(bad), iteration=12)
    runner = case.train(poison)
    assert case.best.exists() and case.file(2).exists()
    for path in case.folder.glob('swa_*'):
        assert all(each.isfinite().all() for each in averaged(path)['state_dict'].values())
    assert 'is not finite' in log_text(runner)
    assert load(case.checkpoint(6))['meta']['iter'] == 24


def test_a_skipped_epoch_leaves_the_other_samples(swa):
    def set_variance(value):
        return lambda runner: runner.model.norm.running_var.fill_(value)

    poison, heal = At('after_train_iter', set_variance(torch.inf), 12), set_variance(1)
    runner = swa.train(poison, At('before_train_epoch', heal, 12))
    samples = [runner.recorder.states[iteration] for iteration in (4, 8, 16, 20, 24)]
    expected = reference.combine(samples, reference.uniform(5))
    assert_close(averaged(swa.file(6))['state_dict'], expected)
    assert 'skipped epoch 3: norm.running_var' in log_text(runner)


def test_lawa_waits_for_min_samples(loop, tmp_path):
    case = Case('lawa', loop, tmp_path)
    runner = case.train(hook=dict(min_samples=3))
    assert ['toy/swa_mAP' in seen for seen in runner.recorder.metrics] == [False] * 2 + [True] * 4
    assert not case.file(2).exists()
    assert_close(averaged(case.file(3))['state_dict'], case.expected(runner.recorder.states, 3))


@pytest.mark.parametrize('reset', [False, True])
def test_write_back_continues_from_the_average(case, reset):
    seen = {}

    def look(runner):
        seen.update(weights=snapshot(runner.model), state=len(runner.optim_wrapper.optimizer.state))

    hook = dict(write_back=True, reset_optimizer=reset)
    states = case.train(At('before_train_iter', look, 20), hook=hook).recorder.states
    assert_close(seen['weights'], case.expected(states, 5))
    assert (seen['state'] == 0) == reset


def test_lawa_writes_back_only_after_min_samples(loop, tmp_path):
    case = Case('lawa', loop, tmp_path)
    states = case.train(hook=dict(write_back=True, min_samples=3)).recorder.states
    assert_same(load(case.checkpoint(2))['state_dict'], states[8])
    assert differs(load(case.checkpoint(3))['state_dict'], states[12])


def test_the_original_swa_names_are_accepted(swa):
    cfg = swa.config(default_hooks__swa=dict(type='SWAHook'), hook=None)
    cfg.default_hooks.swa.update(swa_interval=2, swa_eval=False)
    build(cfg).train()
    info = averaged(swa.file(6))['meta']['mmavg']
    assert (info['n_averaged'], info['metrics'], swa.best.exists()) == (3, {}, False)
