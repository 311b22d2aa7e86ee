# The settings of MMEngine's EMA, with raw and averaged scores side by side.
_base_ = 'mmdet::yolox/yolox_s_8xb8-300e_coco.py'

custom_hooks = _base_.custom_hooks[:2]  # All but MMEngine's EMAHook.
default_hooks = dict(
    swa=dict(type='mmavg.EMAHook', ema_type='ExpMomentumEMA', momentum=0.0001, update_buffers=True)
)
