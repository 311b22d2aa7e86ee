import re
from pathlib import Path

import pytest
import torch
from mmengine.device import get_device
from support import ROOT
from support.commands import as_json, error_of, mmavg, printed, run
from support.runs import averaged

from mmavg.integrations.mmengine.loading import reading_safely

pytestmark = [pytest.mark.det, pytest.mark.slow]


@pytest.mark.parametrize('device', ['default', pytest.param('cuda', marks=pytest.mark.cuda)])
def test_the_detector_learns_and_goes_on_to_an_exported_model(
    tmp_path, capsys, monkeypatch, device
):
    from mmdet.apis import DetInferencer, inference_detector, init_detector

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr('mmavg.training.passes.REFRESH_BATCHES', 8)
    output, folder = printed(capsys, 'demo', '--epochs', 4), tmp_path / 'work_dirs/demo'
    (score,) = re.findall(r'box AP (\S+) on the test split', output)
    (best,) = re.findall(r'\nUse (.*?): ', output)
    assert float(score) > 0.2 and (folder / 'swa_report.png').is_file()
    repeated = printed(capsys, *re.findall(r'mmavg (test .*)', output)[0].split())
    assert f'coco/bbox_mAP: {score}' in repeated and f'Use {best}: ' in repeated

    config, model = str(folder / 'mmavg_demo.py'), str(tmp_path / 'model.pth')
    compared = as_json(capsys, 'compare', config, folder / 'epoch_2.pth', folder)
    logged = as_json(capsys, 'report', folder)
    rounded = [round(score, 3) for score in compared['scores']]
    assert rounded == [logged['validations'][0]['score'], logged['deploy']['score']]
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
    assert_the_readme_s_next_commands_work(Path(config))


def assert_the_readme_s_next_commands_work(config):
    readme = (ROOT / 'README.md').read_text(encoding='utf-8')
    script = readme.partition('\nmmavg demo ')[2].partition('\n')[2].partition('```')[0]
    shorter = "train_cfg['max_epochs'] = 2"
    for split in ('train', 'val', 'test'):
        shorter += f"; {split}_dataloader['dataset']['indices'] = 16"
    unfiltered = "model['test_cfg']['score_thr'] = 0"  # Or so short a run would detect nothing.
    config.write_text(f'{config.read_text()}\n{shorter}\n{unfiltered}\n')
    Path('tools').symlink_to(ROOT / 'tools')
    output = run('bash', '-ec', script)
    assert re.search(r'epoch 2  bbox_mAP  raw \S+  SWA \S+ \([+-]\S+\)\n', output)
    assert 'Testing averaged weights' in output and 'copypaste' not in output
    warnings = re.findall(r'(?:WARNING - |Warning: )(.*)', output)
    assert max(map(warnings.count, warnings), default=0) <= 2  # Once for each command.


def test_another_run_s_folder_is_refused(tmp_path, capsys):
    (tmp_path / 'epoch_1.pth').touch()
    assert 'another run' in error_of(capsys, 'demo', '--work-dir', tmp_path)
    assert (tmp_path / 'epoch_1.pth').exists()
