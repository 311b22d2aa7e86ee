# The averages that tools/accuracy_study.py compares. They only watch, so they share each run.
_base_ = './rtmdet_micro.py'

train_cfg = dict(val_begin=1000)  # The study scores the final files.
ema = dict(type='mmavg.EMAHook', mode='state_dict')
custom_hooks = [
    dict(type='mmavg.LAWAHook', prefix='lawa3_', k=3),
    dict(type='mmavg.LAWAHook', prefix='lawa6_', k=6),
    dict(type='mmavg.LAWAHook', prefix='lawa12_', k=12),
    dict(ema, prefix='ema50_', half_life=50),
    dict(ema, prefix='ema200_', half_life=200),
    dict(ema, prefix='ema0.05_', sigma_rel=0.05),
    dict(ema, prefix='ema0.1_', sigma_rel=0.1),
]
