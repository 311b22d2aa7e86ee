"""The verdict and its words, as a function of a record's rows."""

from dataclasses import replace
from pathlib import Path

import pytest

from mmavg.record.metrics import Preference
from mmavg.record.rows import File, Problem, RunRecord, Start, Validation
from mmavg.record.verdict import Best, format_verdict, summary, verdict
from mmavg.record.yardstick import Measure


def start(name, yardstick='y', **fields):
    return Start(name, fields.pop('run', name), 'epoch', yardstick=yardstick, **fields)


def file(path, score, step=1, tag='raw', of='a', yardstick='y', **fields):
    metrics = None if score is None else {'mAP': score}
    return File(
        of, of, tag, step, path, '', metrics=metrics, yardstick=metrics and yardstick, **fields
    )


def scored(step, score, tag='raw', of='a'):
    return Validation(of, of, tag, step, {'mAP': score})


def verdict_of(*rows, **settings):
    record = RunRecord(Path('run'))
    record.add(*rows)
    return verdict(record, **settings)


def lines(result, *advice):
    return [' '.join(line.split()) for line in format_verdict(result, *advice).splitlines()]


def test_the_order_of_equal_scores():
    order = [
        file('swa_best.pth', 1, tag='swa_', of='b'),
        file('epoch_3.pth', 1, 3, of='b'),
        file('epoch_1.pth', 1, 1, of='b'),
        file('start.pth', 1, None, of='b'),
        file('raw_best.pth', 1, 9, of='b'),
        file('swa_search_best.pth', 1, 9, 'swa_search_', 'b'),
        file('old/swa_best.pth', 1, 9, 'swa_'),
        file('worse.pth', 0.5, 9, of='b'),
    ]
    useless = file('epoch_9.pth', float('nan'), 9, of='b')
    for files in (order, order[::-1]):
        assert verdict_of(start('a'), start('b'), useless, *files).ranking == order


def test_the_newest_yardstick_with_a_scored_file_rules_unless_it_stands_aside():
    rows = [start('a'), file('a.pth', 0.9), start('b', 'z'), file('b.pth', None, of='b')]
    assert verdict_of(*rows).best == Best('run/a.pth', 0.9, 'raw', 1)
    rows += [start('c', 'z', kind='aside'), file('c.pth', 0.1, of='c', yardstick='z')]
    assert verdict_of(rows[0], rows[1], *rows[4:]).best.score == 0.9
    result = verdict_of(*rows, start('d', 'z', kind='search'))
    assert (result.best.score, result.start.id, result.yardstick) == (0.1, 'b', 'z')
    assert verdict_of(*rows[4:], start('d', 'z', kind='search')).start.id == 'd'


def test_the_asked_key_beats_the_start_s_and_the_start_s_beats_a_guess():
    files = [replace(file(f'{n}', n), metrics={'mAP': n, 'size': n}) for n in (1, 2)]
    rows = [start('a', key='size', rule='less'), *files]
    assert verdict_of(*rows).best.path == 'run/1'
    assert verdict_of(*rows, asked=Preference('mAP')).best.path == 'run/2'


def test_without_scores_the_latest_file_of_the_newest_run_with_any_is_the_guess():
    files = [
        file('old.pth', None, 9),
        file('start.pth', None, None, 'swa_', 'b'),
        file('swa_model_1.pth', None, 1, 'swa_', 'b', iteration=99),
        file('iter_9.pth', None, 2, of='b', iteration=9),
        file('early.pth', None, 2, 'swa_', 'b'),
        file('swa_model_2.pth', None, 2, 'swa_', 'b', iteration=1),
    ]
    result = verdict_of(start('a'), start('b'), start('c'), *files, Problem('b', 2, 'Ouch.'))
    assert result.best == Best('run/swa_model_2.pth', None, 'swa_', 2) and summary(result) == (
        {},
        {},
    )
    assert lines(result) == [
        'Survived a failure. At epoch 2: Ouch.',
        'No scores, so nothing was compared. Test before deploying: run/swa_model_2.pth',
    ]
    for empty in (verdict_of(), verdict_of(start('a'))):
        assert lines(empty) == ['No scores, so nothing was compared.'] and empty.record.folder


def test_the_table_has_each_kind_at_its_best_and_the_gain():
    result = verdict_of(
        start('old'),
        Problem('old', 1, 'Not ours.'),
        start('a'),
        Problem('a', 2, 'Ouch.'),
        *(scored(1, 0.3), scored(2, 0.4), scored(3, -1), scored(1, 0.1, 'ema_')),
        *(scored(2, 0.2, 'ema_'), scored(3, 0.5, 'swa_')),
        file('epoch_1.pth', 0.3),
        file('swa_best.pth', 0.5, 3, 'swa_', label='mean of 3'),
    )
    table = lines(result, 'Go on.')
    assert table[:1] + table[2:] == [
        '| Weights | Best mAP | Epoch | File |',
        '| raw weights | 0.3000 | 1 | epoch_1.pth |',
        '| ema_ | 0.2000 | 2 | not kept |',
        '| swa_ mean of 3 | 0.5000 | 3 | swa_best.pth |',
        'Survived a failure. At epoch 2: Ouch.',
        'Advice: Go on.',
        'Best: the mean of 3, at epoch 3, +0.1000 against the best raw model (epoch 2).',
        'Deploy: run/swa_best.pth',
    ]
    texts = dict(key='mAP', method='mean of 3', file='run/swa_best.pth')
    assert summary(result) == (
        {'verdict/score': 0.5, 'verdict/step': 3},
        {f'verdict/{name}': text for name, text in texts.items()},
    )


def test_a_lost_best_and_a_key_that_gave_way_are_pointed_out():
    rows = start('a', key='AP50'), scored(1, 0.9), scored(2, 0.3), scored(2, 0.5, 'swa_')
    lost = 'The best score, 0.9000, is that of raw weights at epoch 1, whose file was not kept.'
    warning, *rest = lines(verdict_of(*rows))[4:]
    assert warning.startswith("Warning: Cannot follow 'AP50'")
    assert rest == [lost, 'No scored file was kept.']
    assert lines(verdict_of(*rows, file('2.pth', 0.3, 2)))[5:7] == [
        lost,
        'Best: the raw weights, at epoch 2.',
    ]


@pytest.mark.parametrize(
    'winner, words',
    [
        (file('x', 1, 5, 'ema_'), 'ema_ average, at epoch 5 of an earlier run in this folder'),
        (file('x', 1, None, 'swa_search_', label='soup'), 'soup'),
    ],
)
def test_a_winner_from_elsewhere_says_so(winner, words):
    result = verdict_of(start('a'), start('b'), scored(2, 0.5, 'stock EMA', 'b'), winner)
    assert lines(result)[-2] == f'Best: the {words}, +0.5000 against the best stock EMA (epoch 2).'
    assert summary(result)[0]['verdict/step'] == (winner.step or 0)


@pytest.mark.parametrize(
    'measure, count, words',
    [
        (
            Measure(evaluator='1', model='1'),
            3,
            'another evaluator or other model settings: 0, 1, 2',
        ),
        (None, 4, 'other data or settings: 0, 1, and 2 more'),
    ],
)
def test_what_was_left_out_is_named_with_the_cause(measure, count, words):
    result = verdict_of(
        start('fileless', 'w', measure=Measure(tensors='1')),
        start('a', 'x', measure=measure),
        start('b', measure=Measure(evaluator='2', model='2', tensors='2')),
        *(file(name, 0.9, yardstick='x') for name in [*map(str, range(count)), 'both']),
        file('both', 0.1, of='b'),
        file('unscored', None),
    )
    assert f'Left out, since they were scored with {words}.' in lines(result)


def test_the_history_is_of_the_ruling_yardstick_and_a_guess_stays_without_a_scored_file():
    rows = [start('a'), replace(scored(1, 0.9), yardstick='x'), scored(2, 0.5), file('2.pth', None)]
    result = verdict_of(*rows)
    assert (result.history, result.best.path, summary(result)) == (rows[2:3], 'run/2.pth', ({}, {}))
    blank = verdict_of(start('a'), file('1', None), file('0', None, None, 'swa_'))
    assert (blank.yardstick, blank.ranking, blank.history, blank.best.step) == ('y', [], [], 1)
