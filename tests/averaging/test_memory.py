import random

import pytest
import torch
from support import FIXTURES

from mmavg import WeightMemory


def state(value):
    return {'w': torch.full((2,), float(value))}


def filled(size=4, steps=(5, 1, 9, 3), eviction='oldest'):
    memory = WeightMemory(size, eviction)
    for step in steps:
        memory.update(step, state(step), {'state': {0: state(-step)}}, error=step / 10)
    return memory


def test_owns_copies():
    memory, live = WeightMemory(3), state(0)
    for step in range(3):
        live['w'] += 1
        memory.update(step, live, {'state': live})
    assert [each['w'][0] for each in memory.get_attr('model_state')] == [1, 2, 3]
    assert [each['state']['w'][0] for each in memory.get_attr('optim_state')] == [1, 2, 3]


def test_oldest_eviction_keeps_the_latest_arrivals():
    assert filled(size=3).get_attr('step') == [1, 9, 3]


@pytest.mark.parametrize('seed', range(10))
def test_worst_eviction_keeps_the_lowest_errors_of_any_sign(seed):
    draw = random.Random(seed)
    errors, size = [draw.uniform(-2, 1) for _ in range(20)], draw.randint(1, 8)
    memory = WeightMemory(size, 'worst')
    memory.update(list(range(20)), list(map(state, errors)), None, errors)
    assert memory.get_attr('error') == [e for e in errors if e in sorted(errors)[:size]]


def test_a_repeated_step_replaces_its_entry():
    memory = filled()
    memory.update(1, state(7))
    assert memory.get_attr('step') == [5, 1, 9, 3]
    assert memory.get_attr('model_state')[1]['w'][0] == 7


def test_sample_removes_distinct_entries_and_follows_its_seed():
    memory = filled()
    steps, states, optimizers, errors = memory.sample(3, seed=1)
    assert sorted(steps + memory.get_attr('step')) == [1, 3, 5, 9]
    assert [each['w'][0] for each in states] == steps == filled().sample(3, seed=1)[0]
    assert [-each['state'][0]['w'][0] for each in optimizers] == steps
    assert errors == [step / 10 for step in steps]
    with pytest.raises(ValueError, match='holds 1'):
        memory.sample(2)


@pytest.mark.parametrize(
    'size, eviction, steps',
    [(9, 'oldest', [5, 1, 9, 3]), (2, 'oldest', [9, 3]), (2, 'worst', [1, 3])],
)
@pytest.mark.parametrize('released', [False, True])
def test_load_keeps_the_order_and_takes_what_fits(tmp_path, size, eviction, steps, released):
    filled().save(tmp_path / 'memory')
    memory = WeightMemory(size, eviction)
    assert memory.load(FIXTURES / 'format_1/memory' if released else tmp_path / 'memory')
    assert memory.get_attr('step') == steps
    assert [each['w'][0] for each in memory.get_attr('model_state')] == steps
    assert [-each['state'][0]['w'][0] for each in memory.get_attr('optim_state')] == steps
    assert memory.get_attr('error') == [step / 10 for step in steps]


def test_a_missing_damaged_or_newer_memory_loses_nothing(tmp_path):
    memory = filled()
    assert memory.load(tmp_path / 'missing') is False
    torch.save({'format': 2}, tmp_path / 'weight_memory.pth')
    with pytest.raises(ValueError, match='Upgrade mmavg'):
        memory.load(tmp_path)
    (tmp_path / 'weight_memory.pth').write_bytes(b'PK')
    with pytest.raises(ValueError, match='damaged'):
        memory.load(tmp_path)
    assert len(memory) == 4


@pytest.mark.parametrize(
    'call, message',
    [
        (lambda: WeightMemory(0), 'size'),
        (lambda: WeightMemory(1, 'best'), 'eviction'),
        (lambda: WeightMemory(1, 'worst').update(1, state(1)), 'error'),
        (lambda: WeightMemory(1).update([1, 2], [state(1)]), 'model_state'),
        (lambda: WeightMemory(1).get_attr('weights'), 'model_state'),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
