"""MMEngine's learning rates for averaging: the SWA phase, and the constant one."""

from mmavg.integrations.mmengine.phase_lr import ConstantSWALR, CyclicSWALR
from mmavg.integrations.mmengine.schedules.constant_lr import hold_lr
from mmavg.integrations.mmengine.schedules.phase import add_swa_phase
from mmavg.integrations.mmengine.schedules.phase_hook import SWAPhaseHook

__all__ = ['ConstantSWALR', 'CyclicSWALR', 'SWAPhaseHook', 'add_swa_phase', 'hold_lr']
