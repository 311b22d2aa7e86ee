# Parameters with 'backbone' in their name get a tenth of the rate, under every schedule.
_base_ = './sgd_nesterov.py'

optim_wrapper = dict(paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.1))))
