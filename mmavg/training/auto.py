"""`--average` for any trainer but MMEngine's: its settings, its run and a base for hosts."""

from __future__ import annotations

import gc
import logging
import sys
import weakref
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping, Sequence

from torch import nn

from mmavg.averaging.batchnorm import refresh_batchnorm
from mmavg.averaging.isolation import private_random_streams
from mmavg.averaging.methods import Power
from mmavg.averaging.model import resolve_device
from mmavg.averaging.tensors import check_patterns
from mmavg.averaging.weights import Saved, Weights
from mmavg.checkpoint.format import KEY, track_states
from mmavg.checkpoint.headers import Header
from mmavg.checkpoint.reading import read_weights
from mmavg.training.cadence import ThinningCadence
from mmavg.training.course import Extent
from mmavg.training.host import Host
from mmavg.training.run import LIVE, Plan, Run
from mmavg.training.tracks import DEFAULT_WIDTH, OTHER_WIDTHS, WidthsTrack
from mmavg.utils.errors import InputError, check_choice, check_int, check_prefix
from mmavg.utils.ranks import failing_together, rank
from mmavg.utils.sharding import first_sharded
from mmavg.utils.text import training_logger
from mmavg.utils.version import FORMAT, check_format
from mmavg.workdir.advice import closing_text
from mmavg.workdir.folder import Position, new_start
from mmavg.workdir.metrics import AUTO, Metrics, Preference
from mmavg.workdir.ranking import Ranking, summary
from mmavg.workdir.validation_id import ValidationSetup

Device = Any  # A torch.device, its name or its index; None for the model's own.


@dataclass(frozen=True)
class AutoSettings:
    """The arguments that `Averager` and the other trainers' hosts share."""

    metric: str | None = None
    rule: str | None = None
    budget: int = 8
    device: Device = None
    prefix: str = 'swa_'
    copy: Sequence[str] = ()
    eval_interval: int = 1
    refresh: Callable[[Any], object] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.metric, (str, type(None))):
            raise InputError(f'metric must be the name of one score, not {self.metric!r}.')
        check_choice('rule', self.rule, ('greater', 'less', None))
        check_int('budget', self.budget, 0)
        check_int('eval_interval', self.eval_interval, 1)
        if not (self.refresh is None or callable(self.refresh)):
            raise InputError(f'refresh must be a function of the model, not {self.refresh!r}.')
        resolve_device(self.device)
        check_patterns(self.copy)
        if check_prefix(self.prefix) == 'raw_':
            raise InputError("The prefix raw_ is that of the raw weights. Use another, as 'swa_'.")

    @property
    def preference(self) -> Preference:
        return Preference(self.metric or 'auto', self.rule)


class AutoRun:
    """A run with the three widths, whose steps are optimizer steps.

    `configured` is the key and the direction that the trainer was given.
    """

    _by_folder: weakref.WeakValueDictionary[Path, AutoRun] = weakref.WeakValueDictionary()

    def __init__(
        self,
        name: str,
        host: Host,
        settings: AutoSettings,
        work_dir: Path,
        step: int,
        extent: Extent,
        state: Mapping[str, Any] | None = None,
        option_names: tuple[str, str] = ('metric', 'rule'),
        resume: str = '',
        longer: str = '',
        configured: Preference = AUTO,
    ) -> None:
        refuse_sharded(host.model)
        with failing_together():
            self._make_way(work_dir, state)
        self._logger = host.logger
        self._step = step
        # No end is set, so that a longer resume samples as an unbroken run does.
        cadence = ThinningCadence(1, 1, sys.maxsize, sigma_rel=min(OTHER_WIDTHS))
        track = WidthsTrack(
            host.model,
            Power(DEFAULT_WIDTH),
            cadence,
            by_epoch=False,
            device=resolve_device(settings.device),
            copy=check_patterns(settings.copy),
            budget=settings.budget,
        )
        self._plan = plan = Plan(
            name,
            settings.prefix,
            track,
            settings.preference,
            max_keep=1,
            interval=settings.eval_interval,
        )
        warnings, resumed = list(track.warnings()), None
        if state is not None:
            resumed = Header(iteration=step, start=state['start'], run_ids=(state['run'],))
            for saved in track_states(dict(state)).values():
                warnings += track.resume(saved, step) if saved.average else []
        if step and not track.averages:
            warnings.append('the checkpoint has no average, so a new one starts.')
        host.logger.info(
            plan.about(f'{track.describe(True, plan.interval)} Its files go to {work_dir}.')
        )
        for warning in warnings:
            host.logger.warning(plan.about(warning))
        start = replace(
            new_start('iteration', settings.preference.over(configured), ValidationSetup()),
            step=step,
            resume=resume,
            longer=longer,
        )
        self.run = Run(host, [plan], work_dir, start, extent, resumed, option_names=option_names)
        self.close = weakref.finalize(self, self.run.close)
        self._by_folder[work_dir.resolve()] = self

    @classmethod
    def _make_way(cls, work_dir: Path, state: Mapping[str, Any] | None) -> None:
        """The folder's lock keeps out other processes, and this other runs of the same one."""
        place = work_dir.resolve()
        if place in cls._by_folder:
            gc.collect()  # A run that an exception has ended may linger in a cycle.
        other = cls._by_folder.get(place)
        if other is None or not other.close.alive:
            return
        if state is None or state['run'] != other.run.start.run:
            raise InputError(
                f'Another training of this program is still writing in {work_dir}. Give each model '
                'a work_dir of its own, or finish() the other one first.'
            )
        other.close()

    @property
    def has_an_unknown_past(self) -> bool:
        """Whether it resumes a training that the folder's record does not know."""
        return self.run.start.step > 0 and self.run.start.parent is None

    def sample(self, step: int, extent: Extent) -> None:
        self.run.advance(step, extent)
        self.run.sample(self._plan, step, self._step)  # Two optimizers count two steps at once.
        self._step = step

    def validate(self, at: Position, metrics: Mapping[str, object]) -> Mapping[str, object]:
        """After the trainer's own validation. Returns the average's metrics."""
        return self.run.validate(at, metrics)[self._plan.prefix]

    def finish(
        self, at: Position, validates: bool, weights: Weights | None = LIVE
    ) -> Ranking | None:
        result = self.run.finish(at, validates, weights)
        if result is not None:
            self._logger.info(closing_text(result))
        return result

    @contextmanager
    def publishing(self, result: Ranking | None) -> Iterator[tuple[Metrics, dict[str, str]]]:
        """The verdict's numbers and texts, for trackers whose failure must end nothing."""
        with self.run.contained('Logging the verdict'):
            yield summary(result) if result else ({}, {})

    def state_dict(self, step: int) -> dict[str, Any]:
        states = {prefix: state.stored() for prefix, state in self.run.states().items()}
        start = self.run.start
        return {'format': FORMAT, 'start': start.id, 'run': start.run, 'step': step, KEY: states}


def refuse_sharded(model: nn.Module) -> None:
    if found := first_sharded(model):
        raise InputError(
            f'{found}, and this trainer has no whole weights to score and write. Use DDP, or run '
            '`mmavg average` on consolidated checkpoints afterwards.'
        )


def checked_state(state: object) -> Mapping[str, Any]:
    if not isinstance(state, Mapping) or not {'format', 'start', 'run', 'step', KEY} <= set(state):
        raise InputError(
            'That is no saved state of an averaging. Give what `state_dict()` returned.'
        )
    check_format(state['format'], 'The saved average')
    return state


def read_saved(path: Path) -> Weights:
    return Saved(read_weights(path), path)


class AutoHost(Host):
    """What such hosts share. `refresh` is the user's function that runs training batches."""

    def __init__(self, model: nn.Module, refresh: Callable[[Any], object] | None) -> None:
        self.model = model
        self.logger: logging.Logger = training_logger()
        self.refresh_batches = int(refresh is not None)  # It is one call, however long.
        self._refresh = refresh

    def refresh(self, batches: int, step: int) -> None:
        with private_random_streams(self.model, (step + 7919 * rank()) % 2**31):
            refresh_batchnorm(self.model, [None], lambda _: self.run_training_batches())

    def run_training_batches(self) -> None:
        if self._refresh is not None:
            self._refresh(self.model)

    def read(self, path: Path) -> Weights:
        return read_saved(path)
