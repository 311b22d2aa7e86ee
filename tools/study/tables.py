"""The study's tables. A score is on the test split, and a gain pairs the runs of one seed."""

from __future__ import annotations

from functools import partial
from statistics import mean, median, stdev
from typing import Callable, List, Sequence

from study.design import (
    FRESH_SEEDS,
    HOOKS,
    LONGEST_EPOCHS,
    OTHER_MODELS,
    PHASE_PEAKS,
    RATE_FACTORS,
    SHORT_DETECTORS,
    TASKS,
    WITH_A_LONGER_DECAY,
    lengths,
)
from study.findings import Findings, minus
from study.results import tuned_rate

SCHEDULES = 'decay', 'constant'
Table = List[List[str]]


def _signed(value: float, digits: int = 1) -> str:
    return f'{round(value, digits) + 0:+.{digits}f}'  # Adding 0 drops the sign of -0.0.


def _score(values: Sequence[float], digits: int = 1) -> str:
    """Write the mean and the standard deviation."""
    return f'{mean(values):.{digits}f}±{stdev(values):.{digits}f}'


def _gain(values: Sequence[float], digits: int = 1) -> str:
    """Write the mean with its sign, and the standard deviation."""
    return f'{_signed(mean(values), digits)}±{stdev(values):.{digits}f}'


def _range(gains: Sequence[float], unit: str = 'AP', digits: int = 1) -> str:
    """Write the median, and the lowest and the highest gain."""
    low, middle, high = (_signed(pick(gains), digits) for pick in (min, median, max))
    return f'{middle} {unit} ({low} to {high})'


def overview(found: Findings) -> Table:
    """Tabulate what each way of averaging gains and costs."""

    def hook(name: str, schedule: str) -> str:
        return f'{_range(found.hook_gains(name, schedule))} over the raw weights'

    def automatic(
        schedule: str, tasks: Sequence[str] = SHORT_DETECTORS, unit: str = 'AP', digits: int = 1
    ) -> str:
        gains = found.gains_over_the_decay(schedule, tasks)
        return f'{_range(gains, unit, digits)} over a tuned decay'

    classifier = partial(automatic, tasks=['classifier'], unit='points of accuracy')
    language = partial(automatic, tasks=['language'], unit='loss', digits=3)
    phase = f'{_range(found.default_phase_gains())} over the converged model'
    search = '3 copies, up to 4 final validations'
    return [
        ['Your situation', 'What to use', 'Measured gain', 'Cost'],
        ['A constant learning rate', '`mmavg.EMAHook`', hook('EMA', 'constant'), '1 copy'],
        ['', '`mmavg.LAWAHook`', hook('LAWA', 'constant'), '11 copies'],
        ['', '`mmavg.SWAHook`', hook('SWA', 'constant'), '1 copy'],
        ['A decay that you keep', '`mmavg.EMAHook`', hook('EMA', 'decay'), '1 copy'],
        ['', '`--average`', automatic('decay'), search],
        ['A decay that you can drop', '`--hold-lr`', automatic('constant'), search],
        ['A detector that has converged', '`--swa 12 --resume`', phase, '1 copy, 12 epochs'],
        ['A classifier in Lightning', '`AutoAverage()`', classifier('decay'), search],
        ['', '`hold_lr=True`', classifier('constant'), search],
        ['A language model in the Trainer', '`auto_average(trainer)`', language('decay'), search],
        ['', '`hold_lr=True`', language('constant'), search],
    ]


def hooks(found: Findings) -> Table:
    """Tabulate the gains of the three hooks over the raw weights."""
    rows = [['Detector', 'Schedule', 'Raw weights', *HOOKS]]
    for schedule in SCHEDULES:
        for task in SHORT_DETECTORS:
            gains = [_gain(found.hook_gains(hook, schedule, [task])) for hook in HOOKS]
            rows.append([TASKS[task].title, schedule, _score(found.raw(task, schedule)), *gains])
    return rows


def schedules(found: Findings) -> Table:
    """Tabulate the gains over the tuned decay's raw weights."""
    rows = [
        ['Model', 'Peak', 'Decay, raw', 'Decay, averaged', 'Constant, raw', 'Constant, averaged']
    ]
    for task in (*SHORT_DETECTORS, *OTHER_MODELS):
        digits = 3 if TASKS[task].is_loss else 1
        control = found.raw(task, 'decay')
        rows.append(
            [
                TASKS[task].title,
                f'{tuned_rate(found.results, task):g}',
                _score(control, digits),
                _gain(found.gains_over_the_decay('decay', [task]), digits),
                _gain(minus(found.raw(task, 'constant'), control), digits),
                _gain(found.gains_over_the_decay('constant', [task]), digits),
            ]
        )
    return rows


def every_length(found: Findings) -> Table:
    """Tabulate one run at a constant rate against a separate decay of each length."""
    rows = [['Detector', 'Epochs', 'Separate decay', 'Constant, raw', 'Constant, averaged', 'Gain']]
    for task in LONGEST_EPOCHS:
        for epochs in lengths(task):
            decay, averaged = found.decay_of(task, epochs), found.held_at(task, epochs)
            scores = map(_score, (decay, found.held_at(task, epochs, 'raw'), averaged))
            rows.append([TASKS[task].title, str(epochs), *scores, _gain(minus(averaged, decay))])
    return rows


def epochs_saved(found: Findings) -> Table:
    """Tabulate when the average reached the score that the raw weights had at their best."""
    rows = [['Detector', 'Epochs', *(f'Seed {seed}' for seed in FRESH_SEEDS), 'Epochs saved']]
    for task in LONGEST_EPOCHS:
        for epochs in lengths(task):
            pairs = found.epochs_to_the_raw_best(task, epochs)
            cells = [f'{average} instead of {raw}' for raw, average in pairs]
            percent = round(100 * mean(1 - average / raw for raw, average in pairs))
            rows.append([TASKS[task].title, str(epochs), *cells, f'{percent}%'])
    return rows


def untuned(found: Findings) -> Table:
    """Tabulate the constant rate and its controls at each multiple of the tuned peak."""
    arms: dict[str, Callable[[float], list[float]]] = {
        'Step decay': partial(found.untuned, 'decay'),
        'Cosine decay': partial(found.untuned, 'cosine'),
        'Step decay from half the peak': lambda factor: found.untuned('decay', factor / 2),
        '`--hold-lr`, raw': partial(found.untuned, 'constant'),
        '`--hold-lr`, best checkpoint': found.untuned_and_averaged,
    }
    rows = [['Schedule', *(f'{factor:g} × the tuned peak' for factor in RATE_FACTORS)]]
    for name, scores_at in arms.items():
        rows.append([name, *(_score(scores_at(factor)) for factor in RATE_FACTORS)])
    return rows


def phase(found: Findings, task: str) -> Table:
    """Tabulate the SWA phase's average for each of its peaks."""
    start = found.raw(task, 'decay')
    controls = {f'its start ({mean(start):.1f})': start}
    if task == WITH_A_LONGER_DECAY:
        longer = found.longer_decay(task)
        controls[f'the longer decay ({mean(longer):.1f})'] = longer
    names = [f'Gain over {name}' for name in ('its last raw weights', *controls)]
    rows = [["The phase's peak", 'Validation AP', *names]]
    for peak in PHASE_PEAKS[task]:
        averaged, raw = found.phase(task, peak), found.phase(task, peak, 'raw')
        gains = [_gain(minus(averaged, other)) for other in (raw, *controls.values())]
        share = '1' if peak == 1 else f'1/{1 / peak:g}'
        rows.append([share, f'{found.phase_on_val(task, peak):.2f}', *gains])
    return rows
