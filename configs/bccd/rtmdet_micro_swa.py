# The published recipe: the base schedule, then 12 cyclic epochs whose ends are averaged.
_base_ = './rtmdet_micro.py'

train_cfg = dict(max_epochs=32, dynamic_intervals=[(21, 1)])
param_scheduler = [
    _base_.param_scheduler[0],
    dict(_base_.param_scheduler[1], end=20),
    # The best rate to hold. Cycles up to the decay's peak halve the average's AP.
    dict(type='mmavg.CyclicSWALR', lr=0.016, begin=20, convert_to_iter_based=True),
]
default_hooks = dict(swa=dict(type='mmavg.SWAHook'), swa_phase=dict(type='mmavg.SWAPhaseHook'))
