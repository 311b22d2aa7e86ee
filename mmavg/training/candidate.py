"""A set of weights on its way to a score and a file."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from mmavg.averaging.isolation import Excerpt
from mmavg.averaging.weights import LIVE, Weights
from mmavg.checkpoint.format import AveragedInfo
from mmavg.training.host import Writer
from mmavg.utils.files import PathLike
from mmavg.workdir.metrics import AUTO, Preference


class Role(Enum):
    """Why weights are a candidate. That decides which row the record gets of them."""

    VALIDATION = auto()  # The raw weights or an average, at one of the run's validations.
    FINAL = auto()  # One of several averages that are tried at the end of a run, or by a search.
    BASELINE = auto()  # A file that the user had anyway.
    UNSCORED = auto()  # The result of a run that cannot score anything.
    COPY = auto()  # Weights that have won already, and only need a file of their own.


class Place(NamedTuple):
    """Where in a run weights were trained."""

    step: int | None
    iteration: int | None = None


@dataclass(frozen=True)
class Candidate:
    """Weights, with all that the `Keeper` must know to rank and to write them."""

    tag: str  # An average's prefix, or one of the raw tags.
    weights: Weights = LIVE
    role: Role = Role.VALIDATION
    label: str = ''  # Its method in words.
    title: str = ''  # The short name of that.
    info: AveragedInfo | None = None  # What the file of an average says of itself.
    place: Place | None = None  # None is where the training is now.
    path: PathLike | None = None  # The file of a baseline.
    asked: Preference = AUTO  # The key that the user gave for it.
    may_be_best: bool = True  # Whether it may become the best file of its tag.
    numbered_files: int = 0  # How many numbered files of its tag to keep; -1 keeps all.
    # Some values of the weights that a trainer's own validation ran on. A file must match them.
    scored_as: Excerpt = field(default_factory=dict)
    writer: Writer | None = None  # Saves weights that need not go through the model.
