# The published recipe: a decay to convergence, then 12 cyclic epochs whose ends are averaged.
# docs/accuracy.md has its results.
_base_ = './rtmdet_micro.py'

train_cfg = dict(max_epochs=60, dynamic_intervals=[(49, 1)])
optim_wrapper = dict(optimizer=dict(lr=0.064))  # Tuned for this length.
param_scheduler = [
    _base_.param_scheduler[0],
    dict(_base_.param_scheduler[1], end=48),
    dict(type='mmavg.CyclicSWALR', begin=48, convert_to_iter_based=True),
]
default_hooks = dict(swa=dict(type='mmavg.SWAHook'), swa_phase=dict(type='mmavg.SWAPhaseHook'))
