import itertools
import shutil

import pytest
import torch
from support import detectors, reference, runs
from support.commands import error_of, mmavg, printed, saved
from support.reference import assert_close, assert_same, assert_same_as_on_the_cpu, differs
from support.runs import Case, averaged, build, load, toy_config
from support.toy import Toy, snapshot

from mmavg.integrations.mmengine.config import build_runner
from mmavg.integrations.mmengine.loading import reading_safely


def weights(number):
    state = snapshot(Toy())
    return {name: value + number**2 for name, value in state.items()}


@pytest.fixture
def folder(tmp_path):
    """epoch_1.pth to epoch_11.pth, among files that are not to be averaged."""
    folder = tmp_path / 'work dir [1]'
    folder.mkdir()
    for number in range(1, 12):
        torch.save({'state_dict': weights(number)}, folder / f'epoch_{number}.pth')
    torch.save({'state_dict': weights(50)}, folder / 'best_mAP_epoch_12.pth')
    mmavg('average', folder, '--last', 2, '-o', folder / 'ema_model_12.pth')
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / 'out.pth'


def assert_mean(out, numbers, profile=None, tolerance=2e-6):
    states = list(map(weights, numbers))
    expected = reference.combine(states, profile or reference.uniform(len(states)))
    assert_close(averaged(out)['state_dict'], expected, tolerance)


@pytest.mark.parametrize(
    'options, numbers, profile',
    [
        (['--last', 3], [9, 10, 11], None),
        (['--range', 8, 10], [8, 9, 10], None),
        (['--sigma-rel', 0.1], range(1, 12), reference.power(11, 0.1)),
        (['--last', 4, '--sigma-rel', 0.2], range(8, 12), reference.power(4, 0.2)),
        (['--last', 3, '--weights', 1, 2, 5], [9, 10, 11], [1 / 8, 2 / 8, 5 / 8]),
        (['--last', 2, '--weights', 1e308, 1e308], [10, 11], None),
    ],
)
def test_a_folder_is_averaged_as_asked(folder, out, options, numbers, profile):
    mmavg('average', folder, '-o', out, *options)
    assert_mean(out, numbers, profile)
    sources = averaged(out)['meta']['mmavg']['sources']
    assert sources == [str(folder / f'epoch_{number}.pth') for number in numbers]


def test_files_in_a_shell_s_order_keep_their_weights_and_are_sorted(folder, out):
    mmavg('average', folder / 'epoch_10.pth', folder / 'epoch_9.pth', '-o', out, '--weights', 3, 1)
    assert_mean(out, [9, 10], [0.25, 0.75])


def saved_on_a_gpu(state, path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.serialization, 'location_tag', lambda storage: 'cuda:3')
        torch.save({'state_dict': state}, path)


def saved_by_mmdet_2(state, path):
    hidden = {'ema_' + name.replace('.', '_'): value for name, value in state.items()}
    checkpoint = {'state_dict': {**weights(40), **hidden}, 'meta': {'CLASSES': ('a', 'b')}}
    torch.save(checkpoint, path, _use_new_zipfile_serialization=False)


def prefixed(state):
    return {f'module.{name}': value for name, value in state.items()}


def halved(state):
    return {name: v.half() if v.is_floating_point() else v for name, v in state.items()}


LAYOUTS = {
    'bare': torch.save,
    'wrapped': lambda state, path: torch.save({'state_dict': prefixed(state)}, path),
    'tutorial': lambda state, path: torch.save(
        {'epoch': 1, 'model_state_dict': state, 'loss': torch.tensor(0.5)}, path
    ),
    'half': lambda state, path: torch.save(halved(state), path),
    'gpu': saved_on_a_gpu,
    'mmdet 2': saved_by_mmdet_2,
    'stock ema': lambda state, path: torch.save(
        {'state_dict': weights(40), 'ema_state_dict': {'steps': 9, **prefixed(state)}}, path
    ),
}


@pytest.mark.parametrize('layout', LAYOUTS)
@pytest.mark.parametrize('mixed', [False, True])
def test_files_as_people_have_them(tmp_path, out, layout, mixed):
    for number in (1, 2, 3):
        save = torch.save if mixed and number == 2 else LAYOUTS[layout]
        save(weights(number), tmp_path / f'iter_{number * 500}.pth')
    mmavg('average', tmp_path, '--range', 500, 1500, '-o', out)
    file = averaged(out)
    holder = {'bare': None, 'half': None, 'tutorial': 'model_state_dict'}.get(layout, 'state_dict')
    found = file[holder] if holder else file
    expected = reference.combine(list(map(weights, (1, 2, 3))), reference.uniform(3))
    assert_close(found, expected, 2e-3 if layout == 'half' else 2e-6)
    assert (found['head.bias'].dtype == torch.float16) == (layout == 'half' and not mixed)
    classes = file.get('meta', {}).get('dataset_meta')
    assert classes == ({'classes': ('a', 'b')} if '2' in layout else None)


def test_an_infinite_mask_is_kept(tmp_path, out):
    mask = torch.tensor([0, -torch.inf])
    for number in (1, 2):
        torch.save({**weights(number), 'attention_mask': mask}, tmp_path / f'epoch_{number}.pth')
    mmavg('average', tmp_path, '--last', 2, '-o', out)
    assert torch.equal(averaged(out)['attention_mask'], mask)


def test_safetensors_are_written_and_tested(swa, tmp_path):
    library = pytest.importorskip('safetensors.torch')
    swa.train()
    out = tmp_path / 'OUT.SAFETENSORS'
    mmavg('average', swa.folder, '--last', 6, '-o', out)
    expected, written = averaged(swa.file(6)), library.load_file(out)
    assert_same_as_on_the_cpu(
        {name: written[name] for name in expected['state_dict']}, expected['state_dict']
    )
    mmavg('test', saved(swa.config(), tmp_path / 'config.py'), out)
    score = expected['meta']['mmavg']['metrics']['toy/mAP']
    assert str(score) in max(swa.folder.glob('*/*.json')).read_text()


def truncate(path):
    path.write_bytes(path.read_bytes()[:900])


def with_tensor(name, value):
    return lambda path: torch.save({**weights(1), name: value}, path)


@pytest.mark.parametrize(
    'damage, words',
    [
        (truncate, ['epoch_10.pth', 'truncated']),
        (lambda path: path.write_bytes(b''), ['epoch_10.pth', 'truncated']),
        (lambda path: torch.save({'module': weights(1)}, path), ['epoch_10.pth', 'module']),
        (lambda path: torch.save({'net': weights(1), 'loss': torch.ones(())}, path), ['net, loss']),
        (lambda path: torch.save({'state_dict': None}, path), ['state_dict', 'NoneType']),
        (lambda path: torch.save({'state_dict': weights(1), 'meta': 'x'}, path), ['meta', 'str']),
        (with_tensor('head.bias', torch.zeros(2)), ['epoch_10.pth', 'head.bias', '(2,)']),
        (with_tensor('extra', torch.zeros(2)), ['epoch_10.pth', 'extra']),
        (with_tensor('head.bias', torch.tensor([torch.nan])), ['epoch_10.pth', 'head.bias']),
        (with_tensor('head.bias', torch.tensor([torch.inf])), ['epoch_10.pth', 'head.bias']),
        (lambda path: path.unlink(), ['epoch_10.pth', 'missing']),
        (lambda path: shutil.copy(path, path.with_name('iter_4.pth')), ['epoch_N and iter_N']),
    ],
)
def test_a_bad_file_gives_one_line_and_no_output(folder, out, capsys, damage, words):
    damage(folder / 'epoch_10.pth')
    line = error_of(capsys, 'average', folder, '--range', 9, 11, '-o', out)
    assert all(word in line for word in words), line
    assert not list(out.parent.glob('*out*'))


@pytest.mark.parametrize(
    'options, words',
    [
        ([], '--last K'),
        (['--last', 12], 'there are 11'),
        (['--last', 0], '--last must'),
        (['--range', 9, 13], 'epoch_13.pth'),
        (['--range', 9, 8], 'lower end'),
        (['--last', 2, '--weights', 1], '1 values for 2 files'),
        (['--last', 2, '--weights', 1, -1], 'weight must'),
        (['--best', 2], 'no validation scores'),
        (['--from-state'], 'no running average'),
        (['--last', 2, '--update-bn', 2], '--config'),
    ],
)
def test_a_bad_request_gives_one_line_and_no_output(folder, out, capsys, options, words):
    assert words in error_of(capsys, 'average', folder, '-o', out, *options)
    assert not out.exists()


def test_an_existing_file_is_replaced_only_by_force_and_a_source_never(folder, out, capsys):
    out.write_text('mine')
    assert '--force' in error_of(capsys, 'average', folder, '--last', 2, '-o', out)
    assert out.read_text() == 'mine'
    mmavg('average', folder, '--last', 2, '-o', out, '--force')
    assert_mean(out, [10, 11])
    source = folder / 'epoch_1.pth'
    assert 'one of' in error_of(capsys, 'average', folder, '--last', 2, '-o', source, '--force')


@pytest.mark.parametrize('update_bn', [0, 3])
def test_a_run_s_checkpoints_give_the_swa_hook_s_file(loop, tmp_path, out, update_bn):
    case = Case('swa', loop, tmp_path / 'run')
    case.train(hook=dict(begin=2, update_bn=update_bn))
    refresh = ['--config', saved(case.config(), tmp_path / 'config.py'), '--update-bn', update_bn]
    mmavg('average', case.folder, '--range', case.step(3), case.step(6), '-o', out, *refresh)
    ours, hooks = averaged(out), averaged(case.file(6))
    assert_same_as_on_the_cpu(ours['state_dict'], hooks['state_dict'])
    assert ours['state_dict']._metadata == hooks['state_dict']._metadata
    assert ours['meta']['dataset_meta'] == hooks['meta']['dataset_meta']


@pytest.mark.parametrize('rule, epochs', [([], [2, 5]), (['--rule', 'less'], [1, 4])])
def test_best_goes_by_the_logged_raw_scores(case, out, rule, epochs):
    script = [score for raw in (1, 9, 4, 2, 8, 3) for score in (-raw, raw)]
    states = case.train(val_evaluator__script=script).recorder.states
    mmavg('average', case.folder, '--best', 2, '-o', out, *rule)
    expected = reference.combine([states[4 * epoch] for epoch in epochs], [0.5, 0.5])
    assert_close(averaged(out)['state_dict'], expected)


def test_from_state_takes_the_hook_s_average(case, out):
    case.train()
    mmavg('average', case.checkpoint(4), '--from-state', '-o', out)
    assert_same(averaged(out)['state_dict'], averaged(case.file(4))['state_dict'])


def test_from_state_chooses_among_several_by_name(tmp_path, out, capsys):
    hooks = [dict(type='EMAHook', momentum=0.2), dict(type='SWAHook'), dict(type='LAWAHook', k=2)]
    hooks[2]['prefix'] = 'lawa_'
    build(toy_config(tmp_path, custom_hooks=hooks)).train()
    assert 'swa_, lawa_, stock' in error_of(capsys, 'average', tmp_path, '--from-state', '-o', out)
    for name, source in (('lawa_', 'lawa_model_6.pth'), ('stock', 'epoch_6.pth')):
        mmavg('average', tmp_path, '--from-state', name, '-o', out, '--force')
        assert_same(averaged(out)['state_dict'], load(tmp_path / source)['state_dict'])


@pytest.mark.det
@pytest.mark.slow
def test_yolox_is_refreshed_offline(shapes, tmp_path, out):
    cfg = detectors.shrunk('mmdet::yolox/yolox_nano_8xb8-300e_coco.py', shapes, tmp_path)
    cfg.default_hooks.checkpoint.interval = 1
    build_runner(cfg).train()
    config = saved(cfg, tmp_path / 'config.py')
    mmavg('average', tmp_path, '--last', 2, '-o', tmp_path / 'plain.pth')
    mmavg('average', tmp_path, '--last', 2, '-o', out, '--config', config, '--update-bn', 2)
    plain, refreshed = (averaged(path)['state_dict'] for path in (tmp_path / 'plain.pth', out))
    for name, value in plain.items():
        assert differs({name: value}, refreshed) == ('running_' in name), name


def test_a_tensor_named_like_an_ema_s_is_averaged_like_any(tmp_path, out):
    for number in (1, 3):
        pair = {
            'codebook': torch.full((2,), 1.0 * number),
            'ema_codebook': torch.full((2,), 10.0 * number),
        }
        masks = {
            'a.weight_mask': torch.tensor([1.0, number > 1]),
            'mine': torch.tensor(1.0 * number),
        }
        torch.save({**weights(number), **pair, **masks}, tmp_path / f'epoch_{number}.pth')
    mmavg('average', tmp_path, '--last', 2, '-o', out, '--copy', 'mine')
    found = averaged(out)
    assert [found[name].tolist() for name in (*pair, *masks)] == [[2, 2], [20, 20], [1, 1], 3]


def test_only_the_newest_run_of_a_folder_is_averaged(swa, out, capsys):
    swa.train(hook=None, epochs=8)
    states = swa.train(hook=None, optim_wrapper__optimizer__lr=0.2).recorder.states
    assert 'Left out epoch_7.pth, epoch_8.pth' in printed(
        capsys, 'average', swa.folder, '--last', 4, '-o', out
    )
    assert_close(averaged(out)['state_dict'], swa.expected(states, begin=2))
    named = map(swa.checkpoint, (5, 6, 7))
    assert 'mix two runs' in error_of(capsys, 'average', *named, '-o', out, '--force')


@pytest.mark.parametrize('resume', [False, True])
def test_the_newest_start_is_found_though_its_clock_is_behind(swa, out, monkeypatch, resume):
    first = swa.train(hook=None, epochs=3 if resume else 8)
    monkeypatch.setattr(runs, '_CLOCK', itertools.count(next(runs._CLOCK) - 8 * 3600))
    with reading_safely():
        second = swa.train(hook=None, resume=resume, optim_wrapper__optimizer__lr=0.2)
    mmavg('average', swa.folder, '--last', 6, '-o', out)
    states = {**first.recorder.states, **second.recorder.states}
    assert_close(averaged(out)['state_dict'], swa.expected(states))


def test_a_resumed_run_is_one_run_and_published_copies_are_passed_over(swa, out, capsys):
    settings = dict(hook=None, default_hooks__checkpoint__published_keys=['state_dict', 'meta'])
    first = swa.runner(epochs=3, **settings)
    with reading_safely():
        first.train()
        second = swa.train(resume=True, **settings)
    assert len(list(swa.folder.glob('epoch_*-*.pth'))) == 2
    assert 'Warning' not in printed(capsys, 'average', swa.folder, '--last', 6, '-o', out)
    states = {**first.recorder.states, **second.recorder.states}
    assert_close(averaged(out)['state_dict'], swa.expected(states))


def test_from_state_sees_through_a_compiled_submodule(swa, out):
    model = Toy()
    model.init_weights = lambda: None  # MMEngine's fails on a compiled submodule.
    model.head = torch.compile(model.head, backend='eager')
    swa.train(model=model, epochs=2)
    mmavg('average', swa.checkpoint(2), '--from-state', '-o', out)
    assert_same(averaged(out)['state_dict'], averaged(swa.file(2))['state_dict'])


@pytest.mark.parametrize(
    'classes, noise, warning',
    [('ba', 0.1, 'classes'), ('ab', 9, 'unrelated'), ('ab', 0.1, None)],
)
def test_files_that_do_not_belong_together_need_a_flag(
    tmp_path, out, capsys, classes, noise, warning
):
    first, change = torch.randn(2, 30, 30, generator=torch.Generator().manual_seed(0))
    for name, weight, order in (('a', first, 'ab'), ('b', first + noise * change, classes)):
        meta = {'dataset_meta': {'classes': tuple(order)}}
        torch.save({'state_dict': {'fc.weight': weight}, 'meta': meta}, tmp_path / f'{name}.pth')
    command = ('average', tmp_path / 'a.pth', tmp_path / 'b.pth', '-o', out)
    if warning:
        line = error_of(capsys, *command)
        assert warning in line and '--allow-mismatch' in line and not out.exists()
    output = printed(capsys, *command, *['--allow-mismatch'] * bool(warning))
    assert warning in output if warning else 'Warning' not in output


def test_too_many_checkpoints_are_refused(folder, out, capsys, monkeypatch):
    monkeypatch.setattr('mmavg.workdir.checkpoints.MAX_CHECKPOINTS', 10)
    assert 'reads up to 10' in error_of(capsys, 'average', folder, '--last', 2, '-o', out)


def test_a_numbered_folder_of_predictions_is_no_checkpoint(folder, out):
    (folder / 'epoch_99').mkdir()
    (folder / 'epoch_99/predictions.json').write_text('[]')
    mmavg('average', folder, '--last', 2, '-o', out)
    assert averaged(out)['meta']['mmavg']['sampled'] == [10, 11]
