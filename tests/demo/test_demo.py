import re
from pathlib import Path

import pytest
import torch
from mmengine.device import get_device
from support import ROOT
from support.commands import as_json, error_of, mmavg, on_the_gpus, printed, run
from support.manual import blocks
from support.runs import averaged

from mmavg.integrations.mmengine.loading import reading_safely

pytestmark = [pytest.mark.det, pytest.mark.slow]


def test_the_readme_s_commands_train_test_and_export_a_detector(tmp_path, capsys, monkeypatch):
    from mmdet.apis import DetInferencer, inference_detector, init_detector

    monkeypatch.chdir(tmp_path)
    output, folder = printed(capsys, 'demo', '--epochs', 6), tmp_path / 'work_dirs/demo'
    assert_the_output_is_plain(output)
    (best,) = re.findall(r'\nUse (.*?): ', output)
    assert sum(path.stat().st_size for path in folder.rglob('*')) < 100e6
    assert sorted(path.name for path in folder.glob('*.py')) == ['ema.py', 'mmavg_demo.py']
    assert (folder / 'ema.py').read_text().splitlines()[1] in blocks('README.md', 'python')[0]
    assert_the_readme_s_next_command_shows_coco_s_table()

    config, model = str(folder / 'mmavg_demo.py'), str(tmp_path / 'model.pth')
    compared = as_json(capsys, 'compare', config, folder / 'epoch_4.pth', folder)
    logged = as_json(capsys, 'report', folder)
    rounded = [round(score, 3) for score in compared['scores']]
    assert rounded == [logged['validations'][2]['score'], logged['deploy']['score']]
    assert 0 < compared['interval'][0] < compared['difference'] < compared['interval'][1]
    assert list(compared['classes']) == ['circle', 'square', 'triangle']

    mmavg('export', folder, '-o', model)
    assert 'mmavg.' not in averaged(model)['meta']['cfg']
    image = str(folder / 'data/images/test_0.png')
    found = DetInferencer(weights=model)(image)['predictions'][0]
    with reading_safely():
        detector = init_detector(config, best, device=get_device())
    expected = inference_detector(detector, image).pred_instances
    assert len(found['bboxes']) > 0
    torch.testing.assert_close(torch.tensor(found['bboxes']), expected.bboxes.cpu())
    assert_a_resume_goes_on_with_the_average(folder)


def assert_the_output_is_plain(output):
    lines = [line for line in output.splitlines() if line]
    starts = ['Training', *['epoch'] * 3, *['|'] * 4, 'Plot: ', 'Use ']
    assert [line[: len(start)] for line, start in zip(lines, starts)] == starts
    assert len(lines) == len(starts) and Path(lines[-2].partition(': ')[2]).is_file()
    assert re.fullmatch(r'epoch 2  bbox_mAP  raw 0.\d{3}  EMA 0.\d{3} \([+-]0.\d{3}\)', lines[1])


def assert_the_readme_s_next_command_shows_coco_s_table():
    script = blocks('README.md', 'sh')[0].partition('\nmmavg demo')[2].partition('\n')[2]
    Path('tools').symlink_to(ROOT / 'tools')
    output = run('bash', '-ec', script, **on_the_gpus(1))
    assert 'Testing averaged weights' in output and 'WARNING' not in output
    assert len(re.findall(r'^ Average (Precision|Recall) ', output, re.M)) == 12
    assert float(re.findall(r'coco/bbox_mAP: (\S+)', output)[0]) > 0.3


def assert_a_resume_goes_on_with_the_average(folder):
    before = averaged(folder / 'swa_model_6.pth')['meta']['mmavg']['sampled']
    one_more_epoch = '--cfg-options', 'train_cfg.max_epochs=7'
    mmavg('train', folder / 'ema.py', '--work-dir', folder, '--resume', *one_more_epoch)
    after = averaged(folder / 'swa_model_7.pth')['meta']['mmavg']['sampled']
    assert before[0] == after[0] == 1 and after[1] == before[1] * 7 // 6


def test_another_run_s_folder_is_refused(tmp_path, capsys):
    (tmp_path / 'epoch_1.pth').touch()
    assert 'another run' in error_of(capsys, 'demo', '--work-dir', tmp_path)
    assert (tmp_path / 'epoch_1.pth').exists()
