"""Whether a search scores what its run scored, so that its winner competes with the run's files."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from pathlib import Path

from mmavg.commands.scorers import weights_for
from mmavg.commands.search.inputs import Inputs, SearchSettings
from mmavg.commands.sources import read_source
from mmavg.training.candidate import Candidate, Place, Role
from mmavg.training.scoring import Scoring
from mmavg.utils.errors import InputError
from mmavg.utils.files import is_remote
from mmavg.utils.ranks import on_rank_zero
from mmavg.workdir.folder import Position, validation_id_for
from mmavg.workdir.metrics import AUTO, Criterion, Metrics, infer_rule
from mmavg.workdir.numbers import format_score
from mmavg.workdir.ranking import Ranking, newest_run, rank_files
from mmavg.workdir.record import RunRecord
from mmavg.workdir.rows import ASIDE, RAW_TAGS, SEARCH, SEARCH_PREFIX, Start
from mmavg.workdir.validation_id import ValidationSetup, digest

# Another device moves a score a little. More room would pass other data as a gain.
_TOLERANCE = 0.002


@dataclass(frozen=True)
class Placement:
    """Where a search stands in its folder's record."""

    start: Start
    mismatch: str = ''  # Why it does not compete with the run's files, if it does not.
    aliases: dict[str, str] = field(default_factory=dict)  # The scorer's name for the run's key.
    # The run's best file with its scores here, if it has to compete anew under another key.
    rival: tuple[Candidate, Metrics] | None = None


def place_search(
    scoring: Scoring, inputs: Inputs, settings: SearchSettings, record: RunRecord
) -> Placement:
    """Make a search's start. A soup rules its own folder; a search on other data stands aside."""
    latest = record.latest
    of_the_run = latest.preference if latest and inputs.run_folder else AUTO
    preference = settings.asked.over(scoring.preference.over(of_the_run))
    at = Position(unit=latest.unit if latest else 'epoch')
    start = on_rank_zero(lambda: scoring.host.new_start(record, at))
    start = replace(start, kind=SEARCH, log='', **vars(preference))
    start = replace(start, validation_id=validation_id_for(start, record))
    if inputs.run_folder is None:
        runs = sorted(str(path.resolve().parent) for path in inputs.paths)
        return Placement(replace(start, run=digest(runs)))

    start = replace(start, run=newest_run(record) or start.run)
    try:
        ranking = rank_files(record, settings.asked)
    except InputError:  # The run has no score of that key.
        ranking = Ranking(record) if _knows_its_data(start) else rank_files(record)
    if not ranking.files or ranking.start is None or ranking.validation_id == start.validation_id:
        return Placement(start)
    ours, theirs = start.setup or ValidationSetup(), ranking.start.setup or ValidationSetup()
    differences = ours.differences(theirs)
    if ours.files == theirs.files and differences == ['other annotations']:
        return Placement(start)  # They were corrected in place, so the old scores are outdated.
    if differences:
        return _aside(start, f'This config has {" and ".join(differences)}')
    return _by_scoring_again(scoring, settings, start, ranking)


def _knows_its_data(start: Start) -> bool:
    """Tell whether the search scores with a config, and not with a function."""
    return start.setup is not None and start.setup.data is not None


def _aside(start: Start, cause: str) -> Placement:
    """Place a search beside its run, and say why."""
    return Placement(
        replace(start, kind=ASIDE),
        f"{cause}, so this search scores differently. The winner does not compete with the run's "
        'files.',
    )


def _by_scoring_again(
    scoring: Scoring, settings: SearchSettings, start: Start, ranking: Ranking
) -> Placement:
    """Place a search where no settings tell: the run's files must score here as they did there."""
    criterion = ranking.criterion
    assert criterion is not None
    files = [f for f in ranking.files if f.tag != SEARCH_PREFIX and not is_remote(f.path)]
    # An average gets a say too: on several ranks, a raw score is not quite that of its file.
    averages = [file for file in files[1:] if file.tag not in RAW_TAGS]
    key, aliases, cause = criterion.key, {}, ''
    for file in (*files[:1], *averages[:1]):
        path, there = Path(ranking.record.locate(file)), criterion.score(file.metrics) or 0
        source = read_source(path, settings.trust, raw=False)
        scores = scoring.score(weights_for(scoring, source, path))
        if key not in scores and not _knows_its_data(start):
            alias = _key_with(there, scores, criterion)
            if alias is None or settings.asked.key not in ('auto', alias):
                # The function was written to rank by another key.
                rival = baseline(file.tag, path, file.step, file.label)
                own_key = settings.asked.over(scoring.preference)
                return Placement(replace(start, **vars(own_key)), rival=(rival, scores))
            aliases = {key: alias}
        here = scores.get(aliases.get(key, key))
        if math.isclose(here or 0, there, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE):
            cause = ''
            break
        cause = (
            f'{path.name} has {format_score(here, key)} here and {format_score(there, key)} in '
            'the run'
        )
    if cause:
        return replace(_aside(start, cause), aliases=aliases)
    return Placement(replace(start, validation_id=ranking.validation_id), aliases=aliases)


def _key_with(score: float, scores: Metrics, criterion: Criterion) -> str | None:
    """Find a function's own name for the run's key, by the score that it has."""
    for key, value in scores.items():
        if math.isclose(value, score, rel_tol=1e-3) and infer_rule(key) in (criterion.rule, None):
            return key
    return None


def baseline(tag: str, path: Path, step: int | None, label: str) -> Candidate:
    """Make the candidate for a file that competes where it lies."""
    return Candidate(
        tag, role=Role.BASELINE, label=label, place=Place(step), path=path, may_be_best=False
    )
