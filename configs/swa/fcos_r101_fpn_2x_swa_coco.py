_base_ = 'mmdet::fcos/fcos_r101-caffe_fpn_gn-head-1x_coco.py'

train_cfg = dict(max_epochs=36)
# MMDetection's only 2x config is multi-scale, so this stretches its 1x schedule.
param_scheduler = [
    _base_.param_scheduler[0],
    dict(_base_.param_scheduler[1], end=24, milestones=[16, 22]),
    dict(type='mmavg.CyclicSWALR', lr=0.01, begin=24, convert_to_iter_based=True),
]
default_hooks = dict(swa=dict(type='mmavg.SWAHook'), swa_phase=dict(type='mmavg.SWAPhaseHook'))
