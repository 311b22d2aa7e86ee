_base_ = './rtmdet_micro.py'

default_hooks = dict(swa=dict(type='mmavg.LAWAHook'))
