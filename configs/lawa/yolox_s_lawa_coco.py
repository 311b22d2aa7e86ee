# The mean of the latest tenth of the run. The plain keys stay the stock EMAHook's average.
_base_ = 'mmdet::yolox/yolox_s_8xb8-300e_coco.py'

default_hooks = dict(swa=dict(type='mmavg.LAWAHook'))
