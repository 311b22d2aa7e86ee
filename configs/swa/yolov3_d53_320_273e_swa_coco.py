_base_ = 'mmdet::yolo/yolov3_d53_8xb8-320-273e_coco.py'

train_cfg = dict(max_epochs=285, dynamic_intervals=[(274, 1)])
param_scheduler = [
    *_base_.param_scheduler,
    dict(type='mmavg.CyclicSWALR', lr=0.001, begin=273, convert_to_iter_based=True),
]
default_hooks = dict(swa=dict(type='mmavg.SWAHook'), swa_phase=dict(type='mmavg.SWAPhaseHook'))
