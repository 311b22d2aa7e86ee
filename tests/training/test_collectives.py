"""Which of the engine's functions every rank must call, and how often a validation does that."""

import sys
from collections import Counter
from contextlib import contextmanager
from importlib import import_module
from inspect import getmembers, isclass, unwrap

from support.plain import Net, averager, sgd, train_an_epoch

from mmavg.utils import ranks
from mmavg.workdir import metrics

ENGINE = [f'mmavg.training.{name}' for name in ('averager', 'run', 'keeper', 'evaluator', 'tracks')]
COLLECTIVES = {ranks.on_rank_zero.__code__, ranks.from_all_ranks.__code__}


def marked_functions():
    modules = [import_module(name) for name in ENGINE]
    owners = [*modules, *(kind for each in modules for _, kind in getmembers(each, isclass))]
    members = [member for owner in owners for _, member in getmembers(owner, callable)]
    return {unwrap(each).__code__ for each in members if getattr(each, 'is_collective', False)}


@contextmanager
def watching(on_call):
    sys.setprofile(lambda frame, event, _: on_call(frame) if event == 'call' else None)
    try:
        yield
    finally:
        sys.setprofile(None)


def test_each_function_of_the_engine_that_leads_to_a_collective_call_is_marked(tmp_path):
    marked, callers = marked_functions(), set()

    def note_callers(frame):
        if frame.f_code in COLLECTIVES:
            while frame := frame.f_back:
                if frame.f_globals['__name__'] in ENGINE:
                    callers.add(frame.f_code)

    net, state = Net(), None
    with watching(note_callers):
        for _ in range(2):
            averaging = averager(net, tmp_path, refresh=lambda model: None)
            if state:
                averaging.load_state_dict(state)
            train_an_epoch(net, sgd(net), averaging.step)
            averaging.validate()
            state = averaging.state_dict()
            averaging.finish()
    assert len(callers) > 20 and [code.co_name for code in callers - marked] == []


def test_the_metric_is_chosen_at_the_first_validation_alone(tmp_path):
    net, calls = Net(), Counter()
    averaging = averager(net, tmp_path)
    for validation in range(3):
        train_an_epoch(net, sgd(net), averaging.step)

        def count(frame, validation=validation):
            if frame.f_code is metrics.choose_criterion.__code__:
                calls[validation] += 1

        with watching(count):
            averaging.validate()
    assert calls == {0: 1}
