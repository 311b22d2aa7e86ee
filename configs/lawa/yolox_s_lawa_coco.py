# The mean of the latest tenth of the run. The usual keys stay MMEngine's EMA.
_base_ = 'mmdet::yolox/yolox_s_8xb8-300e_coco.py'

default_hooks = dict(swa=dict(type='mmavg.LAWAHook'))
