# A linear warm-up, and 0.8 times the rate after each epoch.
_base_ = './warmup_constant.py'

param_scheduler = [*_base_.param_scheduler, dict(type='ExponentialLR', gamma=0.8)]
