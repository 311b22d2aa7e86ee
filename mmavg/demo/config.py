"""A small RTMDet for the generated shapes."""

from __future__ import annotations

from pathlib import Path

from mmavg.checkpoint.config_text import ConfigValues
from mmavg.demo.shapes import CLASSES
from mmavg.integrations.mmengine.config import Config


def demo_config(data_root: Path, epochs: int) -> Config:
    """Make the config of the detector, its data and its training."""
    return Config(
        dict(
            default_scope='mmdet',
            model=_model(),
            **_split('train', data_root),
            **_split('val', data_root),
            **_split('test', data_root),
            train_cfg=dict(by_epoch=True, max_epochs=epochs, val_interval=2),
            val_cfg={},
            test_cfg={},
            optim_wrapper=dict(
                optimizer=dict(type='AdamW', lr=0.008, weight_decay=0.05),
                paramwise_cfg=dict(norm_decay_mult=0, bias_decay_mult=0, bypass_duplicate=True),
            ),
            # The rate stays high after the warm-up, as in the SWA paper, so the raw weights wander.
            param_scheduler=[
                dict(type='LinearLR', start_factor=0.01, end=1, convert_to_iter_based=True)
            ],
            default_hooks=dict(
                logger=dict(type='LoggerHook', interval=8),
                checkpoint=dict(type='CheckpointHook', interval=1, max_keep_ckpts=3),
            ),
            visualizer=dict(type='DetLocalVisualizer', vis_backends=[dict(type='LocalVisBackend')]),
            randomness=dict(seed=0),
        )
    )


def _model() -> ConfigValues:
    """Describe the detector."""
    layers = dict(norm_cfg=dict(type='BN'), act_cfg=dict(type='SiLU', inplace=True))
    return dict(
        type='RTMDet',
        use_syncbn=False,
        data_preprocessor=dict(type='DetDataPreprocessor', mean=[96] * 3, std=[64] * 3),
        backbone=dict(
            type='CSPNeXt',
            deepen_factor=0.167,
            widen_factor=0.125,
            channel_attention=False,
            **layers,
        ),
        neck=dict(
            type='CSPNeXtPAFPN',
            in_channels=[32, 64, 128],
            out_channels=32,
            num_csp_blocks=1,
            **layers,
        ),
        bbox_head=dict(
            type='RTMDetSepBNHead',
            num_classes=len(CLASSES),
            in_channels=32,
            feat_channels=32,
            stacked_convs=1,
            anchor_generator=dict(type='MlvlPointGenerator', offset=0, strides=[8, 16, 32]),
            bbox_coder=dict(type='DistancePointBBoxCoder'),
            loss_cls=dict(type='QualityFocalLoss', use_sigmoid=True, beta=2.0),
            loss_bbox=dict(type='GIoULoss', loss_weight=2.0),
            with_objectness=False,
            **layers,
        ),
        train_cfg=dict(
            assigner=dict(type='DynamicSoftLabelAssigner', topk=13),
            allowed_border=-1,
            pos_weight=-1,
        ),
        test_cfg=dict(
            nms_pre=100,
            min_bbox_size=0,
            score_thr=0.02,
            nms=dict(type='nms', iou_threshold=0.6),
            max_per_img=20,
        ),
    )


def _split(name: str, root: Path) -> ConfigValues:
    """Describe one split's loader and evaluator."""
    training = name == 'train'
    annotations = str(root / f'{name}.json')
    pipeline = [
        dict(type='LoadImageFromFile'),
        dict(type='Resize', scale_factor=1.0),
        dict(type='LoadAnnotations'),
        *([dict(type='RandomFlip', prob=0.5)] if training else []),
        dict(type='PackDetInputs'),
    ]
    dataset = dict(
        type='CocoDataset',
        ann_file=annotations,
        data_prefix=dict(img=str(root / 'images')),
        metainfo=dict(classes=CLASSES),
        pipeline=pipeline,
        test_mode=not training,
    )
    sampler = dict(type='DefaultSampler', shuffle=training)
    parts = {f'{name}_dataloader': dict(batch_size=8, sampler=sampler, dataset=dataset)}
    if not training:
        parts[f'{name}_evaluator'] = dict(type='CocoMetric', ann_file=annotations, metric='bbox')
    return parts
