# The mean of the latest 10 epochs' raw weights. The plain keys stay the stock EMAHook's average.
_base_ = 'mmdet::rtmdet/rtmdet_s_8xb32-300e_coco.py'

default_hooks = dict(swa=dict(type='mmavg.LAWAHook', k=10))
