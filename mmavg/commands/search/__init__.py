"""Finding the best average of a run's checkpoints, or the best soup of several runs."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Mapping

from mmavg.commands.result import preference
from mmavg.commands.scorers import scoring_with
from mmavg.commands.search.inputs import SearchSettings, inputs_of, own_folder
from mmavg.commands.search.job import SearchResult, run_search
from mmavg.utils.errors import InputError, check_int
from mmavg.utils.files import PathLike
from mmavg.workdir.checkpoints import run_folder


def search(
    config: Any,
    *work_dirs: PathLike,
    out_dir: PathLike | None = None,
    budget: int = 40,
    metric: str = 'auto',
    rule: str | None = None,
    update_bn: int = 0,
    cfg_options: Mapping[str, object] | None = None,
    trust_checkpoints: bool = False,
    allow_mismatch: bool = False,
    test_dataset: object = None,
) -> SearchResult:
    """Score averages of a finished run's checkpoints on the validation set, and name the best.

    In order, it scores:

    1. The baseline: the last checkpoint, the best by its logged score, and their trainer's own EMA.
    2. Power EMAs, rebuilt from the stored ones if there are any, with a third of the budget.
    3. Means of the last 2, 3, 4, 6, 8, 12, ... checkpoints, with another third.
    4. Single checkpoints, the best first, and a greedy soup of them.
    5. The best average with a BatchNorm refresh, if such layers train and the budget is 4 or more.

    The best average is written as `swa_search_best`, also where a checkpoint beats it.

    Truncated and non-finite checkpoints are left out. A config's scores are kept for the next call,
    unless it, a checkpoint or an annotation file changes.

    The winner competes with the run's files if it was scored on the run's validation, also with
    corrected annotations. Where the run does not tell its validation, its best file must score here
    as it did, to within 0.002 or 0.2%. That also shows a Scorer's own name for the run's key. If it
    has no such score, its own key ranks the run's files from then on.

    The result has the `baseline`, the `winner`, their `difference` and the run's best checkpoint as
    `deploy`.

    Args:
        config: What to score with: an MMEngine config or its path, a `Scorer` or a Hugging Face
            Trainer.
        *work_dirs: One run, or several for a soup of their best checkpoints.
        out_dir: The folder for the results. The default is the one work dir.
        budget: The most candidates to score. The last and the best checkpoint always are.
        metric: The key of the score that ranks checkpoints. By default it is inferred.
        rule: Whether a `'greater'` or a `'less'` score is better. By default it is inferred.
        update_bn: The training batches on which to estimate each average's BatchNorm statistics.
        cfg_options: Settings that override the config's, such as `{'model.test_cfg.nms_pre': 500}`.
        trust_checkpoints: Load files with any objects, which runs any code that they hold.
        allow_mismatch: Go on although the files differ in their classes or settings.
        test_dataset: For a Trainer: a test split, on which the winner and the baseline are scored.

    Examples:
        >>> result = mmavg.search('config.py', 'run', budget=8)
        >>> result.deploy.path == mmavg.report('run').deploy.path
        True
    """
    folders = [run_folder(each) for each in work_dirs]
    if not folders:
        raise InputError('Give the work dir of a run, or several for a soup.')
    if len(folders) > 1 and out_dir is None:
        raise InputError('A soup belongs to none of its runs. Say where it goes with --out-dir.')
    settings = SearchSettings(
        Path(out_dir or own_folder(folders[0])).expanduser(),
        check_int('--budget', budget, 1),
        preference(metric, rule),
        check_int('--update-bn', update_bn, 0),
        trust_checkpoints,
        allow_mismatch,
    )
    opening = scoring_with(config, cfg_options, trust_checkpoints, ('val', 'test'), test_dataset)
    inputs = inputs_of(folders, settings)
    with opening as scoring:
        return run_search(scoring, inputs, settings)
