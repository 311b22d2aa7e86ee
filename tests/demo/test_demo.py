import re

import pytest
from support.commands import error_of, mmavg
from support.runs import averaged

pytestmark = pytest.mark.det


@pytest.mark.parametrize('device', ['default', pytest.param('cuda', marks=pytest.mark.cuda)])
def test_the_detector_learns_and_the_printed_command_repeats_its_score(tmp_path, capsys, device):
    mmavg('demo', '--work-dir', tmp_path, '--epochs', 10)
    output = capsys.readouterr().out
    (score,) = re.findall(r'box AP (\S+) on the test split', output)
    assert float(score) > 0.4
    for prefix in ('swa_', 'lawa_', 'ema_'):
        assert averaged(tmp_path / f'{prefix}best.pth')['meta']['mmavg']['metrics']
    assert 'Deploy: ' in output and (tmp_path / 'swa_report.png').is_file()
    mmavg(*re.findall(r'mmavg (test .*)', output)[0].split())
    assert f'coco/bbox_mAP: {score}' in capsys.readouterr().out


def test_another_run_s_folder_is_refused(tmp_path, capsys):
    (tmp_path / 'epoch_1.pth').touch()
    assert 'another run' in error_of(capsys, 'demo', '--work-dir', tmp_path)
    assert (tmp_path / 'epoch_1.pth').exists()
