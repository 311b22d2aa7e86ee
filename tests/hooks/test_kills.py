"""Real SIGKILLs at seeded points, writes included."""

import multiprocessing
import random
import signal

from support.faults import train_until_killed
from support.reference import assert_same
from support.runs import Case, averaged

# A fork server, since starting an interpreter takes longer than these runs.
PROCESSES = multiprocessing.get_context('forkserver')
PROCESSES.set_forkserver_preload(['mmavg', 'torch._dynamo'])


def test_a_run_that_is_killed_again_and_again_ends_like_an_unbroken_one(case, tmp_path):
    draw = random.Random(case.kind + case.loop)
    kills = [('iteration', draw.randint(1, 5))]
    kills += [(event, draw.randint(1, 2)) for event in ('our write', 'our rename', 'checkpoint')]
    draw.shuffle(kills)
    for kill in kills:
        process = PROCESSES.Process(target=train_until_killed, args=(case, *kill))
        process.start()
        process.join(300)
        assert process.exitcode == -signal.SIGKILL
        for path in case.folder.glob('swa_*'):
            assert averaged(path)['meta']['mmavg']['n_averaged'] > 0

    case.train(resume=True)
    whole = Case(case.kind, case.loop, tmp_path / 'whole')
    whole.train()
    assert_same(averaged(case.file(6))['state_dict'], averaged(whole.file(6))['state_dict'])
    assert not list(case.folder.glob('.*partial'))
