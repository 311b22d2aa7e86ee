"""The logged score is the file's, and the average is what its settings say."""

from pathlib import Path

import pytest
import torch
from mmengine.hooks import Hook
from support import reference
from support.reference import assert_close, assert_same
from support.runs import Case, averaged, build, loader, log_text, toy_config
from support.toy import At, Fit, Toy
from torch import nn
from torch.nn.utils import prune

import mmavg


def assert_file_earns_its_score(case, model, *hooks):
    tested = case.runner(*hooks, model=model, load_from=str(case.file(6))).val()
    assert tested == averaged(case.file(6))['meta']['mmavg']['metrics']


class Adapted(Toy):
    """A low-rank adapter that is merged into a frozen weight for evaluation, as loralib's."""

    def __init__(self):
        super().__init__()
        self.head.weight.requires_grad_(False)
        self.adapter, self.merged = nn.Parameter(torch.full((1, 4), 0.3)), False

    def train(self, mode=True):
        if mode == self.merged:
            self.head.weight.data += self.adapter.data * (-1 if mode else 1)
            self.merged = not mode
        return super().train(mode)

    def predict(self, x):
        features = self.norm(self.stem(x))
        return self.head(features) + (0 if self.merged else features @ self.adapter.T)


def test_a_module_that_merges_itself_for_evaluation(case, tmp_path):
    plain = case.train(model=Adapted(), hook=None, folder=tmp_path / 'plain').recorder.states
    states = case.train(model=Adapted()).recorder.states
    assert_same(states[24], plain[24])
    assert_close(averaged(case.file(6))['state_dict'], case.expected(states))
    assert_file_earns_its_score(case, Adapted())


class Retriever(Toy):
    gallery = 0

    def predict(self, x):
        return super().predict(x) + (0 if self.training else self.gallery)


class Gallery(Hook):
    def before_val(self, runner):
        runner.model.gallery = runner.model.stem.weight.sum().item()


def test_what_a_hook_derives_before_validation_is_derived_from_the_average(swa):
    runner = swa.train(Gallery(), model=Retriever())
    assert runner.model.gallery == runner.model.stem.weight.sum().item()
    assert_file_earns_its_score(swa, Retriever(), Gallery())


class Swapper(Hook):
    """Another package's average, which it swaps in for each validation."""

    def __init__(self):
        self.other = nn.Linear(4, 1)
        self.other.bias.data.fill_(7)

    def _swap(self, runner, metrics=None):
        ours, theirs = runner.model.head.bias.data, self.other.bias.data
        kept = ours.clone()
        ours.copy_(theirs)
        theirs.copy_(kept)

    before_val_epoch = after_val_epoch = _swap


def test_a_hook_that_swaps_weights_neither_harms_nor_is_harmed(swa):
    swapper = Swapper()
    swa.train(swapper)
    assert swapper.other.bias.item() == 7
    assert_file_earns_its_score(swa, Toy())


def test_a_normal_hook_acts_before_the_sample_and_sees_the_scores(ema):
    model, seen = Toy(), []
    model.teacher = nn.Parameter(torch.zeros(()), requires_grad=False)

    class Teacher(Hook):
        def after_train_iter(self, runner, **batch):
            runner.model.teacher.fill_(runner.iter + 1)

        def after_val_epoch(self, runner, metrics):
            seen.append('toy/swa_mAP' in metrics)

    ema.train(Teacher(), model=model)
    expected = sum(share * t for t, share in enumerate(reference.exponential(24, 0.2), 1))
    assert averaged(ema.file(6))['state_dict']['teacher'].item() == pytest.approx(expected)
    assert seen == [True] * 6


def test_frozen_and_named_tensors_reach_the_file_bit_for_bit(every_case):
    model = Toy()
    model.stem.weight.requires_grad_(False)
    runner = every_case.train(model=model, hook=dict(copy=['head.*', 'nothing']))
    saved = averaged(every_case.file(6))['state_dict']
    for name in ('stem.weight', 'head.weight', 'head.bias'):
        assert torch.equal(saved[name], runner.recorder.states[24][name])
    assert "'nothing', which matches no tensor" in log_text(runner)


def test_pruning_that_begins_late_is_followed(case):
    late = At('before_train_iter', lambda r: prune.l1_unstructured(r.model.head, 'weight', 0.5), 10)
    runner = case.train(late)
    states = {
        t: {'head.weight_orig': state.get('head.weight_orig', state.get('head.weight'))}
        for t, state in runner.recorder.states.items()
    }
    saved = averaged(case.file(6))['state_dict']
    assert_close({'head.weight_orig': saved['head.weight_orig']}, case.expected(states))
    assert torch.equal(saved['head.weight_mask'], runner.model.head.weight_mask.cpu())


class Lazy(Toy):
    def __init__(self):
        super().__init__()
        self.register_buffer('centre', None)

    def predict(self, x):
        self.centre = x.mean(0) if self.centre is None else self.centre
        return super().predict(x)


def test_a_buffer_that_the_first_forward_makes_does_not_stop_a_resume(every_case):
    case = every_case
    case.train(model=Lazy(), epochs=3)
    runner = case.train(model=Lazy(), resume=True)
    file = averaged(case.file(6))
    assert file['meta']['mmavg']['n_averaged'] == len(case.sampled())
    assert torch.equal(file['state_dict']['centre'], runner.model.centre.cpu())


@pytest.mark.parametrize(
    'later, warning, sampled',
    [
        (dict(begin=0.75), 'INFO - EMAHook (swa_): it now begins after the saved', [37, 48]),
        (dict(begin=20), 'goes on with its samples since 19', [19, 48]),
        (dict(begin=18, momentum=0.4), 'goes on with the EMA with momentum 0.4', [19, 48]),
    ],
)
def test_a_resume_with_changed_settings_warns_and_leaves_no_gap(ema, later, warning, sampled):
    def train(epochs, **arguments):
        runner = build(
            ema.config(
                hook=None,
                epochs=epochs,
                resume=True,
                default_hooks__swa={**ema.hook(), **arguments},
            )
        )
        runner.train()
        return runner

    first, second = train(6, begin=0.75), train(12, **later)
    assert warning in log_text(second)
    states, expected = {**first.recorder.states, **second.recorder.states}, None
    for t in range(sampled[0], 49):
        momentum = later.get('momentum', 0.2) if t > 24 else 0.2
        expected = reference.combine([expected or states[t], states[t]], [1 - momentum, momentum])
    file = averaged(ema.file(12))
    assert file['meta']['mmavg']['sampled'] == sampled
    assert_close(file['state_dict'], expected)


@pytest.mark.parametrize(
    'epochs, hook, warning',
    [
        (4, dict(type='mmavg.SWAHook', begin=0.75), 'only one sample'),
        (4, dict(type='mmavg.SWAHook'), None),
    ],
)
def test_a_setting_that_will_disappoint_is_pointed_out_at_the_start(
    tmp_path, epochs, hook, warning
):
    halt = At('after_train_iter', lambda runner: setattr(runner.train_loop, 'stop_training', True))
    runner = build(toy_config(tmp_path, epochs=epochs, custom_hooks=[hook]), halt)
    runner.train()
    start = log_text(runner).partition('(train)')[0]
    assert warning in start if warning else 'Hook (swa_)' not in start.partition('WARNING')[2]


@pytest.mark.parametrize('attribute', ['pred_dir', 'proposals_file', 'out_file_path', 'file_path'])
def test_every_kind_of_dump_exists_for_both(swa, tmp_path, attribute):
    class Dumping(Fit):
        def compute_metrics(self, results):
            metrics = super().compute_metrics(results)
            Path(getattr(self, attribute)).write_text(repr(metrics['mAP']))
            return metrics

    metric = Dumping()
    setattr(metric, attribute, str(tmp_path / 'dump'))
    last = swa.train(val_evaluator=[metric], epochs=2).recorder.metrics[-1]
    dumps = [float((tmp_path / name).read_text()) for name in ('dump', 'swa_dump')]
    assert dumps == [last['toy/mAP'], last['toy/swa_mAP']]


def test_persistent_validation_workers_keep_their_random_streams(swa, tmp_path):
    data = dict(loader(noise=0.5), num_workers=1, persistent_workers=True)
    runs = (
        swa.train(hook=hook, folder=tmp_path / name, epochs=3, val_dataloader=data)
        for name, hook in (('plain', None), ('watched', {}))
    )
    plain, watched = ([seen['toy/mAP'] for seen in run.recorder.metrics] for run in runs)
    assert plain == watched


@pytest.mark.parametrize(
    'method', [dict(type='Window', k=3), mmavg.Window(3)], ids=['config', 'object']
)
def test_a_built_in_method_uses_the_same_door(tmp_path, method):
    case = Case('lawa', 'epoch', tmp_path)
    states = case.train(mmavg.AveragingHook(method=method), hook=None).recorder.states
    assert_close(averaged(case.file(6))['state_dict'], case.expected(states))


def test_a_method_whose_weight_is_no_share_is_refused(swa):
    class Heavy(mmavg.Method):
        def weight(self, n_averaged):
            return n_averaged

    with pytest.raises(ValueError, match=r'Heavy\(\).weight\(5\) is 5'):
        swa.train(mmavg.AveragingHook(method=Heavy()), hook=None)
