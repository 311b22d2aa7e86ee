_base_ = './rtmdet_micro.py'

default_hooks = dict(swa=dict(type='mmavg.EMAHook', sigma_rel=0.05, mode='state_dict'))
