"""Real SIGKILLs at seeded points, writes included."""

import random
import signal

import pytest
from support.faults import train_until_killed
from support.forking import PROCESSES
from support.reference import assert_same
from support.runs import Case, averaged

pytestmark = pytest.mark.slow


def exit_code(case, *kill):
    process = PROCESSES.Process(target=train_until_killed, args=(case, *kill))
    process.start()
    process.join(300)
    return process.exitcode


@pytest.mark.parametrize(
    'kind, loop', [('swa', 'epoch'), ('lawa', 'iter'), ('ema', 'iter'), ('auto', 'epoch')]
)
def test_a_run_that_is_killed_again_and_again_ends_like_an_unbroken_one(
    every_case, tmp_path, monkeypatch
):
    monkeypatch.setenv('CUDA_VISIBLE_DEVICES', '')  # A forked process cannot use CUDA.
    case, draw = every_case, random.Random(every_case.kind + every_case.loop)
    kills = [('iteration', draw.randint(1, 5))]
    kills += [(event, draw.randint(1, 2)) for event in ('our write', 'our rename', 'checkpoint')]
    draw.shuffle(kills)
    for kill in kills:
        assert exit_code(case, *kill) == -signal.SIGKILL
        for path in case.folder.glob('swa_*'):
            assert averaged(path)['meta']['mmavg']['n_averaged'] > 0

    whole = Case(case.kind, case.loop, tmp_path / 'whole')
    assert exit_code(case, 'never', 0) == exit_code(whole, 'never', 0) == 0
    for ours, theirs in ((case.file(6), whole.file(6)), (case.best, whole.best)):
        assert_same(averaged(ours)['state_dict'], averaged(theirs)['state_dict'])
    assert not list(case.folder.glob('.*partial'))
