_base_ = 'mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py'

train_cfg = dict(max_epochs=24)
param_scheduler = [
    *_base_.param_scheduler,
    dict(type='mmavg.CyclicSWALR', lr=0.02, begin=12, convert_to_iter_based=True),
]
default_hooks = dict(swa=dict(type='mmavg.SWAHook'), swa_phase=dict(type='mmavg.SWAPhaseHook'))
