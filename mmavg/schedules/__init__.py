"""The SWA phase and its learning rates."""

from mmavg.schedules.phase import add_swa_phase
from mmavg.schedules.phase_hook import SWAPhaseHook
from mmavg.schedules.schedulers import ConstantSWALR, CyclicSWALR

__all__ = ['ConstantSWALR', 'CyclicSWALR', 'SWAPhaseHook', 'add_swa_phase']
