"""Which files to write, to remove and never to overwrite, as pure functions of their rows."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Sequence

from mmavg.workdir.metrics import Criterion
from mmavg.workdir.ranking import ranked
from mmavg.workdir.rows import RAW_TAGS, File, best_stem


@dataclass(frozen=True)
class Changes:
    """What a work dir does with one set of scored weights."""

    write: list[str] = field(default_factory=list)  # Names, without their ending.
    remove: list[File] = field(default_factory=list)  # Once those are written.


def leaders(files: Sequence[File], like: File, criterion: Criterion | None) -> list[File]:
    """Return the files that share the best score among those of its run, weights and validation."""
    if criterion is None:
        return []
    kind = like.run, like.tag, like.validation_id
    order = ranked((f for f in files if (f.run, f.tag, f.validation_id) == kind), criterion)
    return [f for f in order if criterion.score(f.metrics) == criterion.score(order[0].metrics)]


def changes_for(
    new: File, files: Sequence[File], criterion: Criterion | None, best: bool, numbered: int = 0
) -> Changes:
    """Decide what to do with the weights of `new`, given the `files` that are on disk.

    Args:
        criterion: None takes them as the best for as long as no best file has a score.
        best: Whether they may become the best file of their kind.
        numbered: How many numbered files of their kind to keep; -1 keeps all.
    """
    write = [best_stem(new.tag)] if best and _improves(new, files, criterion) else []
    if numbered == 0:
        return Changes(write)
    outdated = _outdated(new, files, criterion, numbered) if numbered > 0 else []
    return Changes([*write, f'{new.tag}model_{new.step or 0}'], outdated)


def _improves(new: File, files: Sequence[File], criterion: Criterion | None) -> bool:
    """Tell whether `new` beats the best file of its kind."""
    own = [f for f in files if f.run == new.run and f.tag == new.tag and f.is_best_file]
    if criterion is None:
        return not any(file.metrics for file in own)
    # A checkpoint of the trainer's may hold the best raw weights.
    rivals = leaders(files if new.tag in RAW_TAGS else own, new, criterion)
    to_beat = rivals[0].metrics if rivals else None
    return criterion.signed_score(new.metrics) > criterion.signed_score(to_beat)


def _outdated(
    new: File, files: Sequence[File], criterion: Criterion | None, keep: int
) -> list[File]:
    """Return the run's older numbered files, but not one that the best file failed to take."""
    numbered = {
        file.path: file
        for file in files
        if (file.run, file.tag) == (new.run, new.tag) and file.step != new.step
        if file.path.startswith(f'{new.tag}model_')
    }
    # The latest first. What a resume from an earlier step has outdated comes last.
    order = sorted(numbered.values(), key=lambda f: ((f.step or 0) < (new.step or 0), f.step or 0))
    older = order[::-1][keep - 1 :]
    return [file for file in older if leaders([*files, new], file, criterion) != [file]]
