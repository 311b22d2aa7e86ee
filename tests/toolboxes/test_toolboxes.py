"""`train --average`, `report`, `test` and `search` in other toolboxes, on generated images."""

import numpy as np
import pytest
from mmengine.config import Config
from PIL import Image
from support.commands import as_json, printed, saved


def write_images(root):
    """Dark and bright images, by class in folders, and with masks."""
    random = np.random.default_rng(0)
    for folder in ('images/0', 'images/1', 'masks/0', 'masks/1'):
        (root / folder).mkdir(parents=True)
    for index in range(8):
        mask = (
            (random.random((4, 4)) < 0.2 + 0.6 * (index % 2))
            .astype('uint8')
            .repeat(8, 0)
            .repeat(8, 1)
        )
        pixels = mask[..., None] * 90 + random.integers(0, 160, (32, 32, 3))
        Image.fromarray(pixels.astype('uint8')).save(root / f'images/{index % 2}/{index}.png')
        Image.fromarray(mask).save(root / f'masks/{index % 2}/{index}.png')


BACKBONE = dict(type='ResNet', depth=18, stem_channels=4, base_channels=4, num_stages=1)
BACKBONE.update(strides=(1,), dilations=(1,), out_indices=(0,))
SCALING = dict(mean=[128] * 3, std=[64] * 3)


def segmenter(root):
    steps = [dict(type=name) for name in ('LoadImageFromFile', 'LoadAnnotations', 'PackSegInputs')]
    head = dict(type='FCNHead', in_channels=4, channels=4, num_classes=2, num_convs=1)
    return dict(
        model=dict(
            type='EncoderDecoder',
            data_preprocessor=dict(type='SegDataPreProcessor', size=(32, 32), **SCALING),
            backbone=BACKBONE,
            decode_head=head,
            test_cfg=dict(mode='whole'),
        ),
        dataset=dict(
            type='BaseSegDataset',
            img_suffix='.png',
            data_prefix=dict(img_path=f'{root}/images', seg_map_path=f'{root}/masks'),
            metainfo=dict(classes=('dark', 'bright')),
            pipeline=steps,
        ),
        evaluator=dict(type='IoUMetric'),
        train_cfg=dict(type='IterBasedTrainLoop', max_iters=12, val_interval=4),
        default_hooks=dict(checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=4)),
    )


def classifier(root):
    steps = [dict(type=name) for name in ('LoadImageFromFile', 'PackInputs')]
    return dict(
        model=dict(
            type='ImageClassifier',
            data_preprocessor=SCALING,
            backbone=BACKBONE,
            neck=dict(type='GlobalAveragePooling'),
            head=dict(type='LinearClsHead', num_classes=2, in_channels=4),
        ),
        dataset=dict(type='CustomDataset', data_root=f'{root}/images', pipeline=steps),
        evaluator=[dict(type='SingleLabelMetric'), dict(type='Accuracy')],
        train_cfg=dict(by_epoch=True, max_epochs=3),
    )


def config_of(scope, parts, work_dir):
    dataset, evaluator = parts.pop('dataset'), parts.pop('evaluator')
    cfg = Config(dict(parts, default_scope=scope, work_dir=str(work_dir), randomness=dict(seed=0)))
    cfg.optim_wrapper = dict(optimizer=dict(type='SGD', lr=0.1))
    for split in ('train', 'val', 'test'):
        is_endless = split == 'train' and 'max_iters' in cfg.train_cfg
        sampler = dict(
            type='InfiniteSampler' if is_endless else 'DefaultSampler', shuffle=split == 'train'
        )
        cfg[f'{split}_dataloader'] = dict(dataset=dataset, batch_size=4, sampler=sampler)
    cfg.update(val_cfg={}, test_cfg={}, val_evaluator=evaluator, test_evaluator=evaluator)
    return cfg


def assert_commands_agree(cfg, key, tmp_path, capsys):
    config, folder = saved(cfg, tmp_path / 'config.py'), cfg.work_dir
    trained = printed(capsys, 'train', config, '--average')
    report = as_json(capsys, 'report', folder)
    assert not report['problems']
    assert report['key'] == key and f'Use {report["deploy"]["path"]}: ' in trained
    assert f'{key}: {report["deploy"]["score"]:.4f}' in printed(capsys, 'test', config, folder)
    searched = printed(capsys, 'search', config, folder, '--budget', 5)
    assert f'Use {as_json(capsys, "report", folder)["deploy"]["path"]}: ' in searched
    assert 'scores differently' not in searched


@pytest.mark.parametrize(
    'scope, parts, key',
    [
        pytest.param('mmseg', segmenter, 'mIoU', marks=pytest.mark.toolbox('mmseg')),
        pytest.param(
            'mmpretrain', classifier, 'accuracy/top1', marks=pytest.mark.toolbox('mmpretrain')
        ),
    ],
)
def test_the_commands_agree(tmp_path, capsys, scope, parts, key):
    write_images(tmp_path)
    assert_commands_agree(
        config_of(scope, parts(tmp_path), tmp_path / 'run'), key, tmp_path, capsys
    )
