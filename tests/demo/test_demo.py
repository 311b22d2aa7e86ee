import re

import pytest
import torch
from mmengine.device import get_device
from support.commands import as_json, error_of, mmavg, printed
from support.runs import averaged

from mmavg.integrations.mmengine.loading import reading_safely

pytestmark = [pytest.mark.det, pytest.mark.slow]


@pytest.mark.parametrize('device', ['default', pytest.param('cuda', marks=pytest.mark.cuda)])
def test_the_detector_learns_and_goes_on_to_an_exported_model(tmp_path, capsys, device):
    from mmdet.apis import DetInferencer, inference_detector, init_detector

    output = printed(capsys, 'demo', '--work-dir', tmp_path, '--epochs', 6)
    (score,) = re.findall(r'box AP (\S+) on the test split', output)
    (best,) = re.findall(r'\nUse (.*?): ', output)
    assert float(score) > 0.3 and (tmp_path / 'swa_report.png').is_file()
    repeated = printed(capsys, *re.findall(r'mmavg (test .*)', output)[0].split())
    assert f'coco/bbox_mAP: {score}' in repeated and f'Use {best}: ' in repeated

    config, model = str(tmp_path / 'mmavg_demo.py'), str(tmp_path / 'model.pth')
    compared = as_json(capsys, 'compare', config, tmp_path / 'epoch_2.pth', tmp_path)
    logged = as_json(capsys, 'report', tmp_path)
    rounded = [round(score, 3) for score in compared['scores']]
    assert rounded == [logged['validations'][0]['score'], logged['deploy']['score']]
    assert 0 < compared['interval'][0] < compared['difference'] < compared['interval'][1]
    assert list(compared['classes']) == ['circle', 'square', 'triangle']

    mmavg('export', tmp_path, '-o', model)
    assert 'mmavg.' not in averaged(model)['meta']['cfg']
    image = str(tmp_path / 'data/images/test_0.png')
    found = DetInferencer(weights=model)(image)['predictions'][0]
    with reading_safely():
        detector = init_detector(config, best, device=get_device())
    expected = inference_detector(detector, image).pred_instances
    assert len(found['bboxes']) > 0
    torch.testing.assert_close(torch.tensor(found['bboxes']), expected.bboxes.cpu())


def test_another_run_s_folder_is_refused(tmp_path, capsys):
    (tmp_path / 'epoch_1.pth').touch()
    assert 'another run' in error_of(capsys, 'demo', '--work-dir', tmp_path)
    assert (tmp_path / 'epoch_1.pth').exists()
