"""MMEngine's learning rates for averaging: the SWA phase, and the held rate."""

from mmavg.schedules.holding import hold_lr
from mmavg.schedules.phase import add_swa_phase
from mmavg.schedules.phase_hook import SWAPhaseHook
from mmavg.schedules.schedulers import ConstantSWALR, CyclicSWALR

__all__ = ['ConstantSWALR', 'CyclicSWALR', 'SWAPhaseHook', 'add_swa_phase', 'hold_lr']
