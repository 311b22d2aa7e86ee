"""`EMAHook`: an exponential moving average."""

from __future__ import annotations

from typing import Any, Mapping

from mmengine.runner import Runner

from mmavg.averaging.methods import (
    ExpMomentum,
    Exponential,
    Method,
    MomentumAnnealing,
    Power,
    Uniform,
)
from mmavg.checkpoint.format import TrackState
from mmavg.integrations.mmengine.hooks.arguments import refuse_method, refuse_together
from mmavg.integrations.mmengine.hooks.base import AveragingHook
from mmavg.integrations.mmengine.hooks.planning import RunShape
from mmavg.integrations.mmengine.registry import HOOKS
from mmavg.integrations.mmengine.resuming import EMAAdoption
from mmavg.training.cadence import Cadence, ThinningCadence
from mmavg.training.tracks import DEFAULT_WIDTH, Sampling, Track
from mmavg.utils.errors import InputError, check_between, check_bool, check_choice, check_int

_PLAIN, _UNIFORM = 'ExponentialMovingAverage', 'StochasticWeightAverage'
_WARM_UPS = {
    'MomentumAnnealingEMA': (MomentumAnnealing, 100),
    'ExpMomentumEMA': (ExpMomentum, 2000),
}
_METHOD_ARGUMENTS = ('momentum', 'half_life', 'sigma_rel', 'ema_type')
_TIMING_ARGUMENTS = ('begin', 'begin_iter', 'begin_epoch', 'interval', 'by_epoch')


@HOOKS.register_module()
class EMAHook(AveragingHook):
    """An exponential moving average that leaves the usual keys and the checkpoints raw.

    With no argument about the method, it is a power EMA of width 0.05, buffers included. With
    none about the timing either, it samples ever more rarely where the GPU has no room for it.

    It samples at `begin + 1`, and then every `interval`. It warns of a momentum above 0.5, or so
    low that the first sample will still make up more than 5% of the final average.

    Args:
        momentum: The weight of the new sample. Beside an `ema_type` it defaults to 0.0002.
        half_life: The iterations after which a sample's weight has halved.
        sigma_rel: The width of a power-function EMA, as a share of the run so far.
        ema_type: As in MMEngine's EMAHook, the name of an average, such as `'ExpMomentumEMA'`.
        gamma: As there, the length of that average's warm-up.
        update_buffers: As there, True means `mode='state_dict'`.
        begin_iter: As there, the iteration of the first sample.
        begin_epoch: As there, the epoch of the first sample.
        strict_load: Whether all keys must match on resuming a checkpoint of that hook.
        **shared: The arguments of `AveragingHook`.

    Examples:
        Reach twice as far back as the default does:

        ```python
        default_hooks = dict(swa=dict(type='mmavg.EMAHook', sigma_rel=0.1))
        ```
    """

    def __init__(
        self,
        *,
        momentum: float | None = None,
        half_life: float | None = None,
        sigma_rel: float | None = None,
        ema_type: str | type | None = None,
        gamma: float | None = None,
        update_buffers: bool | None = None,
        strict_load: bool = False,
        begin_iter: int = 0,
        begin_epoch: int = 0,
        **shared: Any,
    ) -> None:
        optional = dict(
            momentum=momentum,
            half_life=half_life,
            sigma_rel=sigma_rel,
            ema_type=ema_type,
            gamma=gamma,
            update_buffers=update_buffers,
            begin_iter=check_int('begin_iter', begin_iter, 0) or None,
            begin_epoch=check_int('begin_epoch', begin_epoch, 0) or None,
        )
        given = [*shared, *(name for name, value in optional.items() if value is not None)]
        refuse_together(given, 'momentum', 'half_life', 'sigma_rel')
        refuse_together(given, 'begin', 'begin_iter', 'begin_epoch')
        refuse_together(given, 'mode', 'update_buffers')
        self._has_timing = not set(given).isdisjoint(_TIMING_ARGUMENTS)
        self._has_mode = 'mode' in given or 'update_buffers' in given
        if update_buffers is not None and check_bool('update_buffers', update_buffers):
            shared['mode'] = 'state_dict'
        shared.setdefault('mode', 'parameters')
        shared.setdefault('by_epoch', False)
        if begin_iter:
            if shared['by_epoch']:
                raise InputError('begin_iter needs by_epoch=False. Give begin, in epochs.')
            shared['begin'] = begin_iter - 1
        super().__init__(**refuse_method(shared))

        self.ema_type = _check_ema_type(ema_type or _PLAIN, given)
        self.momentum = Exponential(0.0002 if momentum is None else momentum).momentum
        self.half_life = None if half_life is None else check_between('half_life', half_life, 0)
        self.sigma_rel = None if sigma_rel is None else Power(sigma_rel).sigma_rel
        self.gamma = None if gamma is None else check_between('gamma', gamma, 0)
        self.strict_load = check_bool('strict_load', strict_load)
        self.begin_epoch = begin_epoch
        self._fits_the_run = set(given).isdisjoint(_METHOD_ARGUMENTS) and not self.write_back

    def plan(self, run: RunShape, fixed: TrackState | None) -> Sampling:
        """Sample from `begin` on, by the method that the arguments give or else by a power EMA."""
        if not self.begin_epoch:
            begin = run.left_out(self.begin, self.by_epoch)
        elif self.begin_epoch > run.max_epochs:
            raise InputError(
                f'begin_epoch={self.begin_epoch}, but the run has {run.max_epochs} epoch(s). '
                'Lower it, or give begin_iter in an iteration-based loop.'
            )
        elif self.by_epoch or not run.counts_epochs:
            begin = self.begin_epoch - 1
        else:
            begin = run.iteration_at(self.begin_epoch - 1)
        cadence = run.cadence(self.by_epoch, begin + 1, self.interval)

        if not self._fits_the_run:
            method, mode = self._given_method(cadence, run), self.mode
        elif fixed is None:
            method, mode = Power(DEFAULT_WIDTH), 'state_dict'
        elif 'sigma_rel' in fixed.method:
            method, mode = Power(fixed.method['sigma_rel']), fixed.mode
        else:
            method, mode = Exponential(fixed.method.get('momentum', self.momentum)), fixed.mode
        if self._has_mode:
            mode = self.mode
        is_fitted = self._fits_the_run and fixed is None
        seldom = None
        if is_fitted and not self._has_timing:
            seldom = ThinningCadence(1, 1, cadence.last, cadence.accumulation, DEFAULT_WIDTH)
        return Sampling(method, cadence, mode, self.by_epoch, begin, is_fitted, seldom)

    def _given_method(self, cadence: Cadence, run: RunShape) -> Method:
        """Build the method that the arguments name."""
        if self.ema_type == _UNIFORM:
            return Uniform()
        if self.sigma_rel is not None:
            return Power(self.sigma_rel)
        method = Exponential(self.momentum)
        if self.ema_type != _PLAIN:
            method_class, default_gamma = _WARM_UPS[self.ema_type]
            method = method_class(self.momentum, self.gamma or default_gamma, cadence.spacing)
        if self.half_life is not None:
            method.set_half_life(self.half_life, self._iterations_between_samples(cadence, run))
        return method

    def _iterations_between_samples(self, cadence: Cadence, run: RunShape) -> int:
        return cadence.spacing * max(1, run.epoch_length) if self.by_epoch else cadence.spacing

    def make_track(self, runner: Runner, resumed: Mapping[str, TrackState]) -> Track:
        """Make the track, and prepare to take over the average of MMEngine's own hook."""
        track = super().make_track(runner, resumed)
        cadence = track.sampling.cadence
        spacing = self._iterations_between_samples(cadence, RunShape.of(runner))
        self.ema_remedy = (
            'Leave out the arguments about the method, so that it fits the run, or set '
            f'half_life={max(1, cadence.count * spacing // 20)}.'
        )
        self.adoption = EMAAdoption(spacing, self.strict_load)
        return track


def _check_ema_type(ema_type: str | type, given: list[str]) -> str:
    """Return the bare name of a type that a config gives as a class or with a scope."""
    name = str(getattr(ema_type, '__name__', ema_type)).rpartition('.')[2]
    check_choice('ema_type', name, (_PLAIN, *_WARM_UPS, _UNIFORM))
    unused = {_PLAIN: ['gamma'], _UNIFORM: ['momentum', 'half_life', 'sigma_rel', 'gamma']}
    for argument in unused.get(name, ['sigma_rel']):
        if argument in given:
            raise InputError(f'{argument} has no meaning with ema_type={name!r}. Remove one.')
    return name
