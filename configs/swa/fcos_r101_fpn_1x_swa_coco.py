_base_ = 'mmdet::fcos/fcos_r101-caffe_fpn_gn-head-1x_coco.py'

train_cfg = dict(max_epochs=24)
param_scheduler = [
    *_base_.param_scheduler,
    dict(type='mmavg.CyclicSWALR', lr=0.01, begin=12, convert_to_iter_based=True),
]
default_hooks = dict(swa=dict(type='mmavg.SWAHook'), swa_phase=dict(type='mmavg.SWAPhaseHook'))
