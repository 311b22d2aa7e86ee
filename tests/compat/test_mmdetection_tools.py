"""MMDetection's own scripts and APIs, unmodified, on our configs and files."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest
from support import detectors
from support.commands import run
from support.runs import averaged

pytestmark = pytest.mark.compiled

WITHOUT_MMAVG = """
import sys
sys.modules['mmavg'] = None
from mmdet.apis import DetInferencer, inference_detector, init_detector
config, weights, image = sys.argv[1:]
model = init_detector(config, weights, device='cpu')
first = inference_detector(model, image).pred_instances.scores[0].item()
second = DetInferencer(weights=weights, device='cpu')(image)['predictions'][0]['scores'][0]
print('result:', model.dataset_meta['classes'], abs(first - second) < 1e-5)
"""


def test_train_resume_test_infer_and_plot(shapes, tmp_path):
    tools = Path(find_spec('mmdet').origin).parent / '.mim/tools'
    config, best = tmp_path / 'config.py', tmp_path / 'ema_best.pth'
    cfg = detectors.learning_config(shapes, tmp_path, epochs=4)
    cfg.train_cfg.val_interval = 1
    cfg.default_hooks.swa = dict(type='mmavg.SWAHook', begin=0)
    cfg.default_hooks.ema = dict(type='mmavg.AutoAverageHook', prefix='ema_', budget=0)
    cfg.dump(str(config))
    run('python', tools / 'train.py', config, '--cfg-options', 'train_cfg.max_epochs=2')
    assert 'resumed an average of 2' in run('python', tools / 'train.py', config, '--resume')

    log = max(tmp_path.glob('*/vis_data/scalars.json'))
    score = max(json.loads(row).get('coco/ema_bbox_mAP', 0) for row in log.read_text().splitlines())
    assert averaged(best)['meta']['mmavg']['metrics']['coco/bbox_mAP'] == score > 0
    assert f'coco/bbox_mAP: {score:.4f}' in run('python', tools / 'test.py', config, best)

    output = run('python', '-c', WITHOUT_MMAVG, config, best, shapes / 'images/val_0.png')
    assert "result: ('circle', 'square', 'triangle') True" in output

    plot = ('plot_curve', log, '--keys', 'bbox_mAP', 'swa_bbox_mAP', '--out', tmp_path / 'plot.png')
    output = run('python', tools / 'analysis_tools/analyze_logs.py', *plot, MPLBACKEND='Agg')
    assert 'metric is swa_bbox_mAP' in output and (tmp_path / 'plot.png').is_file()
