# A linear warm-up, and a cosine that falls at each iteration, to 0 at max_epochs.
_base_ = './warmup_constant.py'

param_scheduler = [
    *_base_.param_scheduler,
    dict(type='CosineAnnealingLR', eta_min=0, convert_to_iter_based=True),
]
