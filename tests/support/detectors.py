"""Real MMDetection configs, shrunk to a few iterations on generated shapes."""

import json

from mmavg.demo.config import demo_config
from mmavg.demo.shapes import CLASSES, write_dataset
from mmavg.integrations.mmengine.config import load_config


def shapes(root):
    """The demo's data, with each box as a mask too."""
    write_dataset(root)
    for path in root.glob('*.json'):
        coco = json.loads(path.read_text())
        for annotation in coco['annotations']:
            x, y, w, h = annotation['bbox']
            annotation['segmentation'] = [[x, y, x + w, y, x + w, y + h, x, y + h]]
        path.write_text(json.dumps(coco))
    return root


def learning_config(data, work_dir, epochs):
    """The first two stages of the demo's detector, which score above zero within two epochs."""
    cfg = demo_config(data, epochs)
    cfg.work_dir = str(work_dir)
    stages = [[64, 128, 1, True, False], [128, 256, 1, True, False]]
    cfg.model.backbone.update(arch_ovewrite=stages, out_indices=(2,))  # MMDetection's spelling.
    cfg.model.neck = dict(type='ChannelMapper', in_channels=[32], out_channels=32, kernel_size=1)
    cfg.model.bbox_head.anchor_generator.strides = [8]
    for loader in (cfg.train_dataloader, cfg.val_dataloader):
        loader.dataset.serialize_data = False  # That collects all garbage, which takes a second.
    cfg.test_dataloader, cfg.test_evaluator = cfg.val_dataloader, cfg.val_evaluator
    return cfg


def shrunk(name, data, work_dir):
    cfg = load_config(str(name))
    cfg.work_dir, cfg.randomness = str(work_dir), dict(seed=0)
    _shrink_model(cfg.model)
    for split in ('train', 'val', 'test'):
        loader = cfg[f'{split}_dataloader']
        loader.update(batch_size=2, num_workers=0, persistent_workers=False, pin_memory=False)
        dataset = loader.dataset.get('dataset', loader.dataset)
        dataset.update(
            data_root=str(data),
            ann_file='train.json' if split == 'train' else 'val.json',
            data_prefix=dict(img='images'),
            metainfo=dict(classes=CLASSES),
            indices=4 if split == 'train' else 2,
        )
        _shrink_images(loader)
    for evaluator in (cfg.val_evaluator, cfg.test_evaluator):
        evaluator.ann_file = str(data / 'val.json')
    cfg.optim_wrapper.optimizer.lr = 1e-5
    cfg.train_cfg.update(max_epochs=2, val_interval=2, dynamic_intervals=None)
    cfg.default_hooks.checkpoint.interval = 99
    cfg.default_hooks.checkpoint.save_last = False
    return cfg


def _nested(value):
    if isinstance(value, dict):
        yield value
    if isinstance(value, (dict, list, tuple)):
        for child in list(value.values() if isinstance(value, dict) else value):
            yield from _nested(child)


def _shrink_model(model):
    model.backbone.init_cfg = None
    if model.backbone.type == 'ResNet':
        model.backbone.update(base_channels=8, stem_channels=8)
        model.neck.in_channels = [channels // 8 for channels in model.neck.in_channels]
        _narrow(model)
    small = dict(num_classes=3, score_thr=1e-9, conf_thr=-1, max_per_img=10, num=16, nms_pre=50)
    for part in _nested(model):
        part.update({key: value for key, value in small.items() if key in part})
        if part.get('type') == 'BatchSyncRandomResize':
            part.update(random_size_range=(64, 128), interval=1)


def _narrow(model):
    for part in _nested([value for key, value in model.items() if key != 'backbone']):
        if model.neck.type == 'FPN':  # A transformer's width is set in many more places.
            wide = [
                key for key, value in part.items() if 'channels' in key and value in (256, 1024)
            ]
            part.update(dict.fromkeys(wide, 32))


def _shrink_images(loader):
    for part in _nested(loader):
        for key in part.keys() & {'scale', 'img_scale', 'crop_size', 'size'}:
            part[key] = (96, 96) if isinstance(part[key], tuple) else [(96, 96)] * 2
        if 'scales' in part:
            part['scales'] = [(96, 96)]
        if 'border' in part:
            part['border'] = (-48, -48)
