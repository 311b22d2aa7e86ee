import json
import pickle
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from threading import Thread

import pytest
import torch
from support import ROOT, detectors
from support.commands import as_json, error_of, mmavg, printed, saved
from support.forking import forked
from support.reference import assert_same
from support.runs import NOISY, averaged, load
from support.toy import Toy, scripted

from mmavg import load_config, report


@pytest.fixture
def config(swa, tmp_path):
    return saved(swa.config(hook=None, epochs=2), tmp_path / 'config.py')


def logged(folder):
    return list(map(json.loads, max(folder.glob('*/*/scalars.json')).read_text().splitlines()))


@pytest.mark.slow
def test_the_one_line_and_the_two_scripts(swa, config, tmp_path):
    child = tmp_path / 'child.py'
    child.write_text("_base_ = 'config.py'\ndefault_hooks = dict(swa=dict(type='mmavg.SWAHook'))\n")
    assert 'toy/swa_mAP' in forked(ROOT / 'tools/train.py', child)[0]
    best = max(row.get('toy/swa_mAP', 0) for row in logged(swa.folder))
    (output,) = forked(ROOT / 'tools/test.py', child, swa.best)
    assert f'toy/mAP: {best:.4f}' in output and 'Testing averaged weights' in output


def test_swa_flags_extend_a_finished_run(swa, config):
    mmavg('train', config)
    mmavg('train', config, '--resume', '--swa', 3, '--swa-lr', 0.03, '--swa-policy', 'constant')
    assert averaged(swa.file(5))['meta']['mmavg']['sampled'] == [3, 5]
    assert logged(swa.folder)[-2]['lr'] == pytest.approx(0.03)


def test_swa_from_takes_an_averaged_file_and_resumes(swa, config, tmp_path):
    mmavg('train', config, '--swa', 1)
    options = ('--swa-from', swa.best, '--work-dir', tmp_path / 'phase', '--resume')
    mmavg('train', config, *options, '--swa', 2)
    mmavg('train', config, *options, '--swa', 3)
    file = averaged(tmp_path / 'phase/swa_model_3.pth')
    assert file['meta']['mmavg']['sampled'] == [1, 3]
    assert file['state_dict']['norm.num_batches_tracked'] == 12 + 12


def test_swa_from_takes_a_model_zoo_url(swa, config, tmp_path, monkeypatch):
    weights = {**Toy().state_dict(), 'norm.num_batches_tracked': torch.tensor(100)}
    zoo = {'state_dict': weights, 'meta': {'CLASSES': ('point',), 'epoch': 12}}
    torch.save(zoo, tmp_path / 'zoo.pth', _use_new_zipfile_serialization=False)
    monkeypatch.setenv('TORCH_HOME', str(tmp_path / 'cache'))
    monkeypatch.setenv('no_proxy', '127.0.0.1')
    handler = partial(SimpleHTTPRequestHandler, directory=str(tmp_path))
    with HTTPServer(('127.0.0.1', 0), handler) as server:
        Thread(target=server.handle_request, daemon=True).start()
        mmavg('train', config, '--swa-from', f'http://127.0.0.1:{server.server_port}/zoo.pth')
    assert averaged(swa.file(12))['state_dict']['norm.num_batches_tracked'] == 100 + 12 * 4


def test_a_config_saved_on_windows_gives_the_same_run(swa, config, tmp_path):
    mmavg('train', config, '--swa', 1)
    config.write_bytes(b'\xef\xbb\xbf' + config.read_bytes().replace(b'\n', b'\r\n'))
    mmavg('train', config, '--swa', 1, '--work-dir', tmp_path / "it's ü")
    files = (swa.best, tmp_path / "it's ü/swa_best.pth")
    assert_same(*(averaged(path)['state_dict'] for path in files))


@pytest.mark.parametrize(
    'options, words',
    [
        (['--resume', 'gone.pth'], 'gone.pth does not exist'),
        (['--swa-from', 'gone.pth'], 'gone.pth does not exist'),
        (['--swa', 0], 'SWA epochs'),
        (['--swa-lr', 0.1], '--swa N'),
        (['--auto-scale-lr'], 'base_batch_size'),
        (['--cfg-options', 'default_hooks.swa.type=mmavg.SwaHook'], 'no mmavg.SwaHook'),
        (['--cfg-options', 'default_hooks.a.type=LAWAHook', 'default_hooks.a.k=0'], 'k must'),
    ],
)
def test_a_bad_request_gives_one_line_before_training(swa, config, capsys, options, words):
    assert words in error_of(capsys, 'train', config, *options)
    assert not swa.folder.exists()


@pytest.mark.slow
def test_amp_without_a_gpu_is_refused(config):
    (output,) = forked(ROOT / 'tools/train.py', config, '--amp', succeeds=False)
    assert '--amp needs a GPU' in output and 'Traceback' not in output


def test_missing_and_wrong_files_are_named(swa, config, tmp_path, capsys):
    assert 'gone.py does not exist' in error_of(capsys, 'train', tmp_path / 'gone.py')
    assert 'gone.pth does not exist' in error_of(capsys, 'test', config, tmp_path / 'gone.pth')
    mmavg('train', config, '--swa', 1)
    assert 'load_from' in error_of(capsys, 'train', config, '--resume', swa.best)
    assert 'overwrite' in error_of(capsys, 'train', config, '--swa-from', swa.checkpoint(2))
    config.write_text('model = dict(')
    assert 'SyntaxError' in error_of(capsys, 'train', config)


@pytest.mark.det
def test_mmdetection_s_test_flags(shapes, tmp_path):
    name = 'mmdet::retinanet/retinanet_r50_fpn_1x_coco.py'
    cfg = detectors.shrunk(name, shapes, tmp_path)
    cfg.pop('tta_pipeline')
    config = saved(cfg, tmp_path / 'config.py')
    mmavg('train', config, '--swa', 1)
    out, best = tmp_path / 'out.pkl', tmp_path / 'swa_best.pth'
    mmavg('test', config, best, '--out', out, '--show-dir', 'painted')
    plain = pickle.loads(out.read_bytes())
    assert len(plain) == len(list(tmp_path.glob('*/painted/*.png'))) == 2
    mmavg('test', config, best, '--out', out, '--tta')
    scores = (
        each[0]['pred_instances']['scores'] for each in (plain, pickle.loads(out.read_bytes()))
    )
    assert len(set(str(each.tolist()) for each in scores)) == 2


def test_hook_arguments_can_be_given_beside_the_flags(swa, config):
    mmavg('train', config, '--swa', 1, '--cfg-options', 'default_hooks.swa.update_bn=2')
    assert averaged(swa.file(3))['meta']['mmavg']['update_bn'] == 2


def test_a_base_config_saved_on_windows_is_read_too(config, tmp_path):
    expected = load_config(config).to_dict()
    config.write_bytes(b'\xef\xbb\xbf' + config.read_bytes())
    (tmp_path / 'sub').mkdir()
    child = tmp_path / 'sub/child.py'
    child.write_text("_base_ = [\n    '../config.py',\n]\nhome = '{{ fileDirname }}'\n")
    assert load_config(child).to_dict() == {**expected, 'home': str(child.parent)}


def test_a_work_dir_stands_for_its_best_file(case, tmp_path, capsys):
    config = saved(case.config(hook=None, **NOISY), tmp_path / 'config.py')
    assert f'Use {case.best}: ' in printed(capsys, 'train', config, '--average')
    output = printed(capsys, 'test', config, case.folder)
    score = as_json(capsys, 'report', case.folder)['deploy']['score']
    assert f'Use {case.best}: ' in output and f'toy/mAP: {score:.4f}' in output
    (tmp_path / 'empty').mkdir()
    assert 'has no checkpoint' in error_of(capsys, 'test', config, tmp_path / 'empty')


def test_average_goes_with_a_phase_and_with_a_config_s_own_hook(swa, config, tmp_path):
    mmavg('train', config, '--average', '--swa', 2, '--cfg-options', 'default_hooks.swa.budget=0')
    methods = [averaged(swa.file(4, p))['meta']['mmavg']['method'] for p in ('swa_', 'swa_phase_')]
    assert methods == [{'name': 'Power', 'sigma_rel': 0.05}, {'name': 'Uniform'}]
    own = saved(swa.config(epochs=1), tmp_path / 'own.py')
    mmavg('train', own, '--average', '--work-dir', tmp_path / 'own')
    assert {p.name for p in tmp_path.glob('own/*_best.pth')} == {'swa_best.pth', 'auto_best.pth'}


@pytest.mark.slow
def test_the_terminal_is_quiet_and_the_log_is_whole(swa, tmp_path):
    config = saved(swa.config(hook=None, epochs=3, **NOISY), tmp_path / 'config.py')
    (trained,) = forked(ROOT / 'tools/train.py', config, '--average')
    lines = trained.splitlines()
    assert len(lines) <= 70 and 'each training checkpoint grows by' in ''.join(lines[:10])
    assert all(words in trained for words in ('Epoch(train)', 'toy/swa_mAP: ', '\nUse '))
    (log,) = swa.folder.glob('*/*.log')
    for words in ('System environment', 'train_dataloader = ', 'Hooks will be executed'):
        assert words in log.read_text() and words not in trained
    (tested,) = forked(ROOT / 'tools/test.py', config, swa.folder)
    assert len(tested.splitlines()) <= 15 and 'toy/mAP: ' in tested


def test_verbose_prints_everything(swa, config, capsys):
    assert 'Hooks will be executed' in printed(capsys, 'train', config, '--verbose')
    assert 'Hooks will be executed' not in printed(capsys, 'test', config, swa.folder)


def test_the_flag_for_fewer_passes(swa, config, capsys):
    options = ('--average', '--eval-interval', 2, '--cfg-options', 'train_cfg.max_epochs=5')
    mmavg('train', config, *options)
    assert [row['step'] for row in logged(swa.folder) if 'toy/swa_mAP' in row] == [2, 4, 5]
    assert 'Add --average' in error_of(capsys, 'train', config, '--eval-interval', 2)


def test_the_best_file_reaches_tensorboard(swa):
    pytest.importorskip('tensorboard')
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    runner = swa.train(
        visualizer=dict(type='Visualizer', vis_backends=[dict(type='TensorboardVisBackend')])
    )
    events, deploy = (
        EventAccumulator(f'{runner.log_dir}/vis_data').Reload(),
        report(swa.folder).deploy,
    )
    assert events.Scalars('verdict/score')[0].value == pytest.approx(deploy.score)
    (file,) = events.Tensors('verdict/file/text_summary')
    assert file.tensor_proto.string_val == [deploy.path.encode()]
    assert events.Tensors('verdict/method/text_summary')


def test_a_validation_has_one_plain_line(swa, tmp_path, capsys):
    cfg = swa.config(epochs=2, val_evaluator=scripted([0.3, 0.357], [0.3, 0.362]))
    output = printed(capsys, 'train', saved(cfg, tmp_path / 'config.py'))
    assert output.count('epoch 2  mAP  raw 0.3570  SWA 0.3620 (+0.0050)\n') == 1


def test_mmengine_s_ema_hook_with_our_argument_gets_our_name(swa, config, capsys):
    options = ('--cfg-options', 'default_hooks.e.type=EMAHook', 'default_hooks.e.sigma_rel=0.05')
    assert "Write type='mmavg.EMAHook'" in error_of(capsys, 'train', config, *options)


def test_the_start_of_an_swa_phase_competes(swa, config, tmp_path, capsys):
    mmavg('train', config)
    phase = ('--swa', 2, '--swa-lr', 3, '--work-dir', tmp_path / 'phase')
    output = printed(capsys, 'train', config, '--swa-from', swa.checkpoint(2), *phase)
    best, start = report(tmp_path / 'phase').deploy, report(swa.folder).deploy
    assert best.score == start.score and f'Use {best.path}: ' in output
    assert output.endswith('against the start of the SWA phase (weights of epoch_2.pth).\n')
    assert_same(load(best.path)['state_dict'], load(swa.checkpoint(2))['state_dict'])


@pytest.mark.parametrize('command', ['train', 'test'])
def test_an_empty_config_is_refused(tmp_path, capsys, command):
    (config := tmp_path / 'empty.py').touch()
    torch.save({'state_dict': Toy().state_dict()}, weights := tmp_path / 'model.pth')
    arguments = [weights] if command == 'test' else []
    line = error_of(capsys, command, config, *arguments, '--work-dir', tmp_path / 'run')
    assert 'empty.py has no model' in line


def test_a_folder_that_cannot_be_written_to_is_refused(config, capsys):
    assert 'Cannot write' in error_of(capsys, 'train', config, '--work-dir', '/proc/self')
