# The settings of MMEngine's EMA, with raw and averaged scores side by side.
_base_ = 'mmdet::rtmdet/rtmdet_s_8xb32-300e_coco.py'

custom_hooks = _base_.custom_hooks[1:]  # All but MMEngine's EMAHook.
default_hooks = dict(
    swa=dict(type='mmavg.EMAHook', ema_type='ExpMomentumEMA', momentum=0.0002, update_buffers=True)
)
