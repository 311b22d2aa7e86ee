# A linear warm-up, then the optimizer's rate. The other schedules here multiply this one, so
# `param_scheduler = _base_.param_scheduler[1:]` drops the warm-up from any of them, and
# `_base_.param_scheduler[0].end = 1000` changes its length.
train_cfg = dict(type='EpochBasedTrainLoop', max_epochs=12, val_interval=1)
val_cfg = dict(type='ValLoop')
test_cfg = dict(type='TestLoop')
param_scheduler = [dict(type='LinearLR', start_factor=0.001, by_epoch=False, end=500)]
