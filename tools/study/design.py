"""What the study trains: its tasks, and the runs that each of its questions needs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

# Seeds 0 and 1 tune the learning rates, and none of these does.
SEEDS = (11, 12, 13)
# For the questions that the runs with `SEEDS` raised.
FRESH_SEEDS = (21, 22, 23)
HOOKS = ('SWA', 'LAWA', 'EMA')
PHASE_EPOCHS = 12
LENGTH_SHARES = (0.25, 0.5, 1)
RATE_FACTORS = (0.25, 1, 4)


@dataclass(frozen=True)
class Task:
    """A model on a data set, with the length of its training."""

    title: str
    module: str  # Of this package. Its `train` runs the task.
    data: str
    epochs: int
    first_rate: float  # Where the tuning begins.
    config: str = ''  # In configs/bccd.
    tuning_seeds: tuple[int, ...] = (0,)
    tuning_epochs: int | None = None  # Where the tuning has another length than `epochs`.
    uses_sgd: bool = False  # In place of AdamW.
    is_loss: bool = False

    @property
    def sign(self) -> int:
        """Give the factor that makes a higher score a better one."""
        return -1 if self.is_loss else 1


_FCOS, _RTMDET = 'fcos_r18.py', 'rtmdet_micro.py'
TASKS = {
    'fcos-bccd': Task('FCOS, BCCD', 'detector', 'bccd', 10, 0.004, _FCOS),
    'fcos-cards': Task('FCOS, cards', 'detector', 'cards', 10, 0.002, _FCOS),
    # From scratch, high rates make some seeds stall, which one seed would not show.
    'rtmdet-bccd': Task('RTMDet, BCCD', 'detector', 'bccd', 20, 0.064, _RTMDET, (0, 1)),
    'rtmdet-long': Task('RTMDet, BCCD', 'detector', 'bccd', 48, 0.032, _RTMDET, tuning_epochs=60),
    'fcos-sgd': Task('FCOS, BCCD', 'detector', 'bccd', 24, 0.02, _FCOS, uses_sgd=True),
    'classifier': Task('ResNet-18 in Lightning', 'classifier', 'cards', 12, 0.002, '', (0, 1)),
    'language': Task('distilgpt2 in the Trainer', 'language_model', '', 2, 0.004, is_loss=True),
}

# The tasks of each question.
SHORT_DETECTORS = ('fcos-bccd', 'fcos-cards', 'rtmdet-bccd')
OTHER_MODELS = ('classifier', 'language')
LONGEST_EPOCHS = {'fcos-bccd': 80, 'rtmdet-long': 48}  # The longest run of each.
UNTUNED_DETECTOR = 'fcos-cards'
# The peaks that the SWA phase tries after a task's decay, as shares of the decay's peak.
PHASE_PEAKS = {'rtmdet-long': (1, 0.5, 0.25, 0.125, 0.0625), 'fcos-sgd': (1, 0.125)}
DEFAULT_PEAKS = {'rtmdet-long': 0.125, 'fcos-sgd': 1}  # What `--swa` takes for their optimizers.
WITH_A_LONGER_DECAY = 'rtmdet-long'  # Its phase is also set against a decay of as many epochs.


class Run(NamedTuple):
    """One training.

    The schedule is 'decay' (the task's own), 'cosine', 'constant' (half of `rate`, as `--hold-lr`
    has it) or 'phase' (the decay of `epochs`, and then the SWA phase).
    """

    task: str
    schedule: str
    rate: float  # The decay's peak.
    epochs: int
    seed: int
    phase_peak: float = 0

    @property
    def name(self) -> str:
        """Name the run's folder and log."""
        return '_'.join(map(str, self))

    @property
    def compares_hooks(self) -> bool:
        """Tell whether the three hooks run beside `--average`, which is scored five times."""
        return self.seed in SEEDS and self.task in SHORT_DETECTORS

    @property
    def is_averaged(self) -> bool:
        """Tell whether averages are scored. They only watch, so a control can do without them."""
        if self.schedule in ('constant', 'phase'):
            return True
        return self.seed in SEEDS and self.task in (*SHORT_DETECTORS, *OTHER_MODELS)

    @property
    def starts_a_phase(self) -> bool:
        """Tell whether SWA phases go on from this run's last checkpoint."""
        if self.task not in PHASE_PEAKS or self.seed not in SEEDS:
            return False
        return self.schedule == 'decay' and self.epochs == TASKS[self.task].epochs


def tuning_runs(task: str, rate: float) -> list[Run]:
    """List the decays that judge one peak."""
    settings = TASKS[task]
    epochs = settings.tuning_epochs or settings.epochs
    return [Run(task, 'decay', rate, epochs, seed) for seed in settings.tuning_seeds]


def schedule_runs(task: str, rate: float) -> list[Run]:
    """List the runs that set a constant rate against the tuned decay."""
    return [
        Run(task, schedule, rate, TASKS[task].epochs, seed)
        for seed in SEEDS
        for schedule in ('decay', 'constant')
    ]


def lengths(task: str) -> list[int]:
    """List a quarter, a half and all of the epochs of a task's longest run."""
    return [round(share * LONGEST_EPOCHS[task]) for share in LENGTH_SHARES]


def length_runs(task: str, rate: float) -> list[Run]:
    """List, for each seed, one run at a constant rate and a decay of each length."""
    runs = []
    for seed in FRESH_SEEDS:
        runs.append(Run(task, 'constant', rate, LONGEST_EPOCHS[task], seed))
        runs += [Run(task, 'decay', rate, epochs, seed) for epochs in lengths(task)]
    return runs


def untuned_runs(task: str, rate: float) -> list[Run]:
    """List the constant rate and its three controls, at the tuned peak and at two wrong ones."""
    arms = (('constant', 1), ('decay', 1), ('cosine', 1), ('decay', 0.5))
    return [
        Run(task, schedule, rate * factor * share, TASKS[task].epochs, seed)
        for seed in FRESH_SEEDS
        for factor in RATE_FACTORS
        for schedule, share in arms
    ]


def phase_runs(task: str, rate: float) -> list[Run]:
    """List, for each seed, a decay, the SWA phases after it, and perhaps a longer decay."""
    runs = []
    for seed in SEEDS:
        decay = Run(task, 'decay', rate, TASKS[task].epochs, seed)
        runs.append(decay)
        runs += [decay._replace(schedule='phase', phase_peak=peak) for peak in PHASE_PEAKS[task]]
        if task == WITH_A_LONGER_DECAY:
            runs.append(decay._replace(epochs=decay.epochs + PHASE_EPOCHS))
    return runs


def runs_of(task: str, rate: float) -> list[Run]:
    """List every run that the questions need of a task, given its tuned peak."""
    runs = []
    if task in (*SHORT_DETECTORS, *OTHER_MODELS):
        runs += schedule_runs(task, rate)
    if task in LONGEST_EPOCHS:
        runs += length_runs(task, rate)
    if task == UNTUNED_DETECTOR:
        runs += untuned_runs(task, rate)
    if task in PHASE_PEAKS:
        runs += phase_runs(task, rate)
    return runs
