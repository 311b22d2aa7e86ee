# A linear warm-up, and a tenth of the rate after epoch 8, and again after epoch 11.
_base_ = './warmup_constant.py'

param_scheduler = [*_base_.param_scheduler, dict(type='MultiStepLR', milestones=[8, 11], gamma=0.1)]
