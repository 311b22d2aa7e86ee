"""The one way by which scored weights reach a work dir."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Callable, Iterator, Mapping, Sequence

from mmavg.checkpoint.format import KEY, ROWS_KEY
from mmavg.training.candidate import Candidate, Role
from mmavg.training.evaluator import Evaluator
from mmavg.training.host import Host
from mmavg.training.metric_choice import MetricChoice
from mmavg.utils.locks import locked
from mmavg.utils.ranks import collective, is_rank_zero, on_rank_zero
from mmavg.workdir.folder import Position, RunFolder, ScoredWeights, completed_start
from mmavg.workdir.keeping import Changes, changes_for
from mmavg.workdir.metrics import AUTO, Metrics, Preference, merged, scalars
from mmavg.workdir.ranking import Ranking
from mmavg.workdir.record import RunRecord
from mmavg.workdir.rows import RAW_TAGS, Baseline, File, Problem, Start, best_stem


@dataclass(frozen=True)
class OpenedFolder:
    """A work dir with a new start in its record, and what every rank knows of its past."""

    folder: RunFolder
    earlier_scores: Metrics  # Each key that the run's validations have had.
    known: dict[ScoredWeights, Metrics]  # Of the weights that the start begins with.
    validations: int


class Keeper:
    """Owns a work dir: it ranks candidates, writes their files and keeps the record.

    Every rank has one, but only rank 0 touches the disk. A method that is marked `@collective`
    tells the other ranks what rank 0 found or did. The others need no second rank.
    """

    def __init__(
        self, host: Host, evaluator: Evaluator, opened: OpenedFolder, metric: MetricChoice
    ) -> None:
        self.metric = metric
        self.validations = opened.validations  # Of the raw weights, in the whole run.
        self._host = host
        self._evaluator = evaluator
        self._folder = opened.folder
        self._known = opened.known
        metric.observe(opened.earlier_scores)

    # Opening.

    @staticmethod
    @collective
    @contextmanager
    def locking(work_dir: Path) -> Iterator[None]:
        """Check that the work dir can be written to, and keep other trainings out of it."""
        with ExitStack() as stack:
            on_rank_zero(lambda: stack.enter_context(locked(work_dir)))
            yield

    @staticmethod
    @collective
    def open_folder(
        host: Host,
        read_record: Callable[[], RunRecord],
        new_start: Callable[[RunRecord], Start],
        at: Position,
        tags: Sequence[str] = (),
        out_dir: Path | None = None,
    ) -> OpenedFolder:
        """Add a start to a work dir's record. Rank 0 alone calls the two functions.

        Args:
            host: Knows the ending of the files.
            read_record: Reads what has happened in the work dir so far.
            new_start: Makes the row of this start from that record.
            at: Where the training is.
            tags: The weights whose half-written files, left by a kill, are to be deleted.
            out_dir: For the files, if they are not to lie beside the record.
        """
        own: list[RunFolder] = []

        def read() -> tuple[Path, Start, Metrics, dict[ScoredWeights, Metrics], int]:
            record = read_record()
            start = completed_start(new_start(record), record, at)
            raw = [row for row in record.history(start) if row.tag == host.traits.raw_tag]
            scores = merged(row.metrics for row in record.history(start, start.validation_id))
            own.append(RunFolder(record, start, at, host.ending, host.logger, out_dir))
            own[0].open(tags)
            return record.folder, start, scores, own[0].known_scores(), len(raw)

        work_dir, start, scores, known, validations = on_rank_zero(read)
        if not is_rank_zero():  # These need only the start and the position.
            own.append(RunFolder(RunRecord(work_dir), start, at, host.ending, host.logger))
        return OpenedFolder(own[0], scores, known, validations)

    @staticmethod
    @collective
    def read_record(read: Callable[[], RunRecord]) -> RunRecord:
        """Give every rank the record as rank 0 reads it, with only the files that exist."""
        return on_rank_zero(lambda: read().on_disk())

    # Where the training is.

    @property
    def start(self) -> Start:
        """The record's row for this launch."""
        return self._folder.start

    @property
    def at(self) -> Position:
        """How far the training is."""
        return self._folder.at

    def advance(self, at: Position) -> None:
        """Move on to `at`. The scores of earlier weights are then no longer the known ones."""
        before = self._folder.at
        if (at.step, at.iteration) != (before.step, before.iteration):
            self._known.clear()
        self._folder.at = at

    def note_progress(self, rate: float | None, is_due: bool, is_end: bool = False) -> None:
        """Record the position and the learning rate, if that is due or has not been for long."""
        if is_rank_zero():
            self._folder.note_milestone(rate, is_due, is_end)

    def note_start(self, start: Start) -> None:
        """Replace the row of this launch."""
        self._folder.start = start
        if is_rank_zero():
            self._folder.add(start)

    def note_problem(self, message: str) -> None:
        """Record a failure that the run has survived."""
        if is_rank_zero():
            self._folder.add(Problem(self.start.id, self.at.step, message))

    def make_way_for_checkpoint(self, path: Path) -> None:
        """Set a file aside that the trainer is about to overwrite, if it must not be lost."""
        if is_rank_zero():
            self._folder.make_way_for_checkpoint(path)

    def note_checkpoint(self, path: str) -> None:
        """Let a checkpoint that the trainer has just saved compete."""
        if is_rank_zero():
            self._folder.note_checkpoint(path, self._host.traits.raw_tag)

    # Candidates.

    def known(self, candidate: Candidate) -> Metrics | None:
        """Return the scores that the candidate has already, also from before a resume."""
        if candidate.role not in (Role.VALIDATION, Role.FINAL):
            return None
        return self._known.get(_identity(candidate))

    @collective
    def submit(self, candidate: Candidate, scores: Mapping[str, object] | None) -> None:
        """Write the files that the candidate's scores earn it, and record those scores.

        `scores` is None if it has none, and rank 0's are those that count.
        """
        row, changes, self._folder.start = on_rank_zero(
            lambda: (*self._decide(candidate, scalars(scores or {})), self.start)
        )
        metrics, known = row.metrics or {}, self.known(candidate)
        self._observe(metrics)
        is_news = scores is not None and metrics != known
        if is_news and candidate.role in (Role.VALIDATION, Role.FINAL):
            self._known[_identity(candidate)] = metrics
            if candidate.tag in RAW_TAGS and known is None:
                self.validations += 1
        failure = None
        try:
            if changes.write:
                self._write(candidate, row, changes)
        except Exception as error:  # The scores are worth their row without a file too.
            failure = error
        # The row last: after a kill, it shows that the files are done.
        if is_news and is_rank_zero():
            self._note_scores(candidate, row)
        if failure is not None:
            raise failure

    def _observe(self, metrics: Metrics) -> None:
        self.metric.prefer(self.start.preference)
        self.metric.observe(metrics)

    def _decide(self, candidate: Candidate, metrics: Metrics) -> tuple[File, Changes]:
        """Make the candidate's row, and find which files it is to be written as. On rank 0."""
        named = self._host.named_metric()
        if named is not None and named != self.start.preference:
            self.note_start(replace(self.start, **vars(named)))
        self._observe(metrics)
        row = self._folder.file_row(candidate.tag, metrics, candidate.label, candidate.title)
        if (place := candidate.place) is not None:
            row = replace(row, step=place.step or None, iteration=place.iteration)
        if candidate.role is Role.COPY:
            return row, Changes([best_stem(row.tag)])
        criterion = self.metric.criterion(candidate.asked)
        if candidate.role is Role.UNSCORED:
            criterion, may_be_best = None, True
        elif candidate.tag in RAW_TAGS and candidate.role is Role.VALIDATION:
            # Where the user must still name the metric, the weights are kept for that.
            can_rank = criterion is not None or self.metric.error is not None
            may_be_best = candidate.may_be_best and can_rank and not self._is_in_a_checkpoint(row)
        else:
            may_be_best = candidate.may_be_best and criterion is not None and bool(metrics)
        files = self._folder.files()
        return row, changes_for(row, files, criterion, may_be_best, candidate.numbered_files)

    def _is_in_a_checkpoint(self, row: File) -> bool:
        """Tell whether the trainer has saved these raw weights in a file that it will keep."""
        return self._host.traits.keeps_checkpoints and self._folder.has_file(row.tag)

    @collective
    def _write(self, candidate: Candidate, row: File, changes: Changes) -> None:
        """Make those changes to the folder, and to its remote copy."""
        meta = {}
        if candidate.info is not None:
            info = replace(candidate.info, metrics=row.metrics or {}, run_id=self.start.run)
            meta[KEY] = info.stored()
        if candidate.role is Role.COPY and candidate.path is not None:
            row = Baseline(**vars(row))  # It stands for a file that the user had anyway.
        criterion = self.metric.criterion(candidate.asked)
        with self._evaluator.writer(candidate) as writer:

            def write(path: Path, rows: str) -> None:
                writer(path, {**meta, ROWS_KEY: rows})

            written, removed, failure = on_rank_zero(
                lambda: self._folder.apply(changes, row, criterion, write)
            )
        self._host.mirror(written, removed)
        if failure is not None:
            raise failure

    def _note_scores(self, candidate: Candidate, row: File) -> None:
        """Add the row that the candidate's role calls for. On rank 0."""
        if candidate.role is Role.BASELINE and candidate.path is not None:
            self._folder.note_baseline(row, candidate.path)
        elif candidate.role in (Role.VALIDATION, Role.FINAL):
            self._folder.note_validation(row, is_final=candidate.role is Role.FINAL)

    # Questions about the folder.

    @collective
    def has_file(self, tag: str) -> bool:
        """Tell whether a numbered file or a checkpoint has the present weights of that tag."""
        return on_rank_zero(lambda: self._folder.has_file(tag))

    @collective
    def missed(self, tag: str) -> bool:
        """Tell whether the resumed start ended before it had validated those weights."""
        return on_rank_zero(lambda: self._folder.missed(tag))

    @collective
    def raw_at_risk(self) -> File | None:
        """Find the checkpoint with the best raw score, unless a file of mmavg's has that too."""
        return on_rank_zero(lambda: self._folder.raw_at_risk(self._host.traits.raw_tag))

    @collective
    def remove_spare_raw(self) -> None:
        """Delete `raw_best` if one of the trainer's checkpoints is as good."""
        removed = on_rank_zero(lambda: self._folder.remove_spare_raw(self._host.traits.raw_tag))
        self._host.mirror([], removed)

    @collective
    def ranking(self, asked: Preference = AUTO) -> Ranking:
        """Rank the run's files, as any command would."""
        return on_rank_zero(lambda: self._folder.ranking(asked))


def _identity(candidate: Candidate) -> ScoredWeights:
    label = candidate.label if candidate.role is Role.FINAL else None
    return ScoredWeights(candidate.tag, label)
