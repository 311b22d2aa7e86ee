"""The ranking and its words, as a function of a record's rows."""

from dataclasses import replace
from pathlib import Path

import pytest

from mmavg.workdir.earlier_releases import with_validation_ids
from mmavg.workdir.metrics import Preference
from mmavg.workdir.ranking import Best, rank_files, summary
from mmavg.workdir.record import RunRecord
from mmavg.workdir.rows import File, Problem, Start, Validation
from mmavg.workdir.validation_id import ValidationSetup
from mmavg.workdir.wording import format_ranking


def start(name, validation_id='y', **fields):
    return Start(name, fields.pop('run', name), 'epoch', validation_id=validation_id, **fields)


def file(path, score, step=1, tag='raw', of='a', validation_id='y', **fields):
    metrics = None if score is None else {'mAP': score}
    run = fields.pop('run', of)
    return File(
        of,
        run,
        tag,
        step,
        path,
        '',
        metrics=metrics,
        validation_id=metrics and validation_id,
        **fields,
    )


def scored(step, score, tag='raw', of='a'):
    return Validation(of, of, tag, step, {'mAP': score}, validation_id='y')


def ranking_of(*rows, **settings):
    record = RunRecord(Path('run'))
    record.add(*rows)
    return rank_files(with_validation_ids(record), **settings)


def lines(result):
    return [' '.join(line.split()) for line in format_ranking(result).splitlines()]


def test_the_order_of_equal_scores():
    order = [
        file('epoch_3.pth', 1, 3, of='b'),
        file('epoch_1.pth', 1, 1, of='b'),
        file('start.pth', 1, None, of='b'),
        file('raw_best.pth', 1, 9, of='b'),
        file('swa_best.pth', 1, tag='swa_', of='b'),
        file('swa_search_best.pth', 1, 9, 'swa_search_', 'b'),
        file('worse.pth', 0.5, 9, of='b'),
    ]
    useless = file('epoch_9.pth', float('nan'), 9, of='b')
    earlier = file('old/swa_best.pth', 2, 9, 'swa_')
    for files in (order, order[::-1]):
        assert ranking_of(start('a'), start('b'), useless, earlier, *files).files == order


def test_a_run_s_newest_validation_id_with_a_scored_file_rules_unless_it_stands_aside():
    rows = [start('a'), file('a.pth', 0.9), start('b', 'z', run='a')]
    rows.append(file('b.pth', None, of='b', run='a'))
    assert ranking_of(*rows).best == Best('run/a.pth', 0.9, 'raw', 1)
    rows.append(start('c', 'z', kind='aside', run='a'))
    rows.append(file('c.pth', 0.1, of='c', validation_id='z', run='a'))
    assert ranking_of(rows[0], rows[1], *rows[4:]).best.score == 0.9
    search = start('d', 'z', kind='search', run='a')
    result = ranking_of(*rows, search)
    assert (result.best.score, result.start.id, result.validation_id) == (0.1, 'b', 'z')
    assert ranking_of(*rows[4:], search).start.id == 'd'


def test_the_asked_key_beats_the_start_s_and_the_start_s_beats_a_guess():
    files = [replace(file(f'{n}', n), metrics={'mAP': n, 'size': n}) for n in (1, 2)]
    rows = [start('a', key='size', rule='less'), *files]
    assert ranking_of(*rows).best.path == 'run/1'
    assert ranking_of(*rows, asked=Preference('mAP')).best.path == 'run/2'


def test_without_scores_the_latest_file_of_the_newest_run_with_any_is_the_guess():
    files = [
        file('old.pth', None, 9),
        file('start.pth', None, None, 'swa_', 'b'),
        file('swa_model_1.pth', None, 1, 'swa_', 'b', iteration=99),
        file('iter_9.pth', None, 2, of='b', iteration=9),
        file('early.pth', None, 2, 'swa_', 'b'),
        file('swa_model_2.pth', None, 2, 'swa_', 'b', iteration=1),
    ]
    result = ranking_of(start('a'), start('b'), start('c'), *files, Problem('b', 2, 'Ouch.'))
    assert result.best == Best('run/swa_model_2.pth', None, 'swa_', 2) and summary(result) == (
        {},
        {},
    )
    assert lines(result) == [
        'Survived a failure. At epoch 2: Ouch.',
        'No scores, so nothing was compared. The latest file is run/swa_model_2.pth',
    ]
    for empty in (ranking_of(), ranking_of(start('a'))):
        assert lines(empty) == ['No scores, so nothing was compared.'] and empty.record.folder


def test_the_table_has_each_kind_at_its_best_and_the_gain():
    result = ranking_of(
        start('old'),
        Problem('old', 1, 'Not ours.'),
        start('a'),
        Problem('a', 2, 'Ouch.'),
        *(scored(1, 0.3), scored(2, 0.4), scored(3, -1), scored(1, 0.1, 'ema_')),
        *(scored(2, 0.2, 'ema_'), scored(3, 0.5, 'swa_')),
        file('epoch_1.pth', 0.3),
        file('swa_best.pth', 0.5, 3, 'swa_', label='mean of 3'),
    )
    table = lines(result)
    assert table[:1] + table[2:] == [
        '| Weights | Best mAP | Epoch | File |',
        '| raw weights | 0.3000 | 1 | epoch_1.pth |',
        '| ema_ | 0.2000 | 2 | not kept |',
        '| swa_ mean of 3 | 0.5000 | 3 | swa_best.pth |',
        'Survived a failure. At epoch 2: Ouch.',
        'Use run/swa_best.pth: mAP 0.5000 (mean of 3, epoch 3), +0.2000 against the best raw '
        'weights (epoch 1).',
    ]
    texts = dict(key='mAP', method='mean of 3', file='run/swa_best.pth')
    assert summary(result) == (
        {'verdict/score': 0.5, 'verdict/step': 3},
        {f'verdict/{name}': text for name, text in texts.items()},
    )


def test_a_lost_best_and_a_key_that_gave_way_are_pointed_out():
    rows = start('a', key='AP50'), scored(1, 0.9), scored(2, 0.3), scored(2, 0.5, 'swa_')
    lost = 'The best score, 0.9000, is that of raw weights at epoch 1, whose file was not kept.'
    warning, *rest = lines(ranking_of(*rows))[4:]
    assert warning.startswith("Warning: Cannot follow 'AP50'")
    assert rest == [lost, 'No scored file was kept.']
    assert lines(ranking_of(*rows, file('2.pth', 0.3, 2)))[5:7] == [
        lost,
        'Use run/2.pth: mAP 0.3000 (raw, epoch 2).',
    ]


@pytest.mark.parametrize(
    'validation_id, score, is_told', [('y', 0.9, True), ('y', 0.5, False), ('x', 0.9, False)]
)
def test_an_earlier_run_gets_one_line_if_it_did_better_on_the_same_validation(
    validation_id, score, is_told
):
    earlier = start('a', validation_id), file('a.pth', score, validation_id=validation_id)
    result = ranking_of(*earlier, start('b'), file('b.pth', 0.5, of='b'), start('fileless'))
    line = (
        'An earlier run in this folder scored better on the same validation: 0.9000, in run/a.pth.'
    )
    assert lines(result)[3:] == [line] * is_told + ['Use run/b.pth: mAP 0.5000 (raw, epoch 1).']


@pytest.mark.parametrize('score, text', [(0, '0.0000'), (0.5, '0.5000')])
def test_the_raw_weights_win_a_tie_and_the_line_gives_the_average_s_score(score, text):
    result = ranking_of(start('a'), file('1.pth', score), file('swa_best.pth', score, tag='swa_'))
    assert lines(result)[-1] == (
        f'Use run/1.pth: mAP {text} (raw, epoch 1). The best average, swa_best.pth, has {text}.'
    )


def test_coco_s_ap_has_three_decimals_everywhere():
    files = [
        replace(file('epoch_22.pth', 0, 22), metrics={'coco/bbox_mAP': 0.066}),
        replace(file('swa_best.pth', 0, 24, 'swa_', title='SWA'), metrics={'coco/bbox_mAP': 0.9}),
    ]
    assert lines(ranking_of(start('a'), *files))[2:] == [
        '| raw weights | 0.066 | 22 | epoch_22.pth |',
        '| swa_ | 0.900 | 24 | swa_best.pth |',
        'Use run/swa_best.pth: coco/bbox_mAP 0.900 (SWA, epoch 24), +0.834 against the best raw '
        'weights (epoch 22).',
    ]


def test_small_scores_keep_four_digits():
    result = ranking_of(start('a'), file('1.pth', 1.2341e-5), file('x', 2.5e-5, tag='swa_'))
    assert lines(result)[2] == '| raw weights | 1.2341e-05 | 1 | 1.pth |'
    assert 'mAP 2.5000e-05 (swa_ average, epoch 1), +1.2659e-05 against' in lines(result)[-1]


@pytest.mark.parametrize(
    'measure, count, words',
    [
        (
            ValidationSetup(evaluator='1', model='1'),
            3,
            'another evaluator or other model settings: 0, 1, 2',
        ),
        (None, 4, 'other data or settings: 0, 1, and 2 more'),
    ],
)
def test_what_was_left_out_is_named_with_the_cause(measure, count, words):
    result = ranking_of(
        start('fileless', 'w', run='a', setup=ValidationSetup(tensors='1')),
        start('a', 'x', setup=measure),
        start('b', run='a', setup=ValidationSetup(evaluator='2', model='2', tensors='2')),
        *(file(name, 0.9, validation_id='x') for name in [*map(str, range(count)), 'both']),
        file('both', 0.1, of='b', run='a'),
        file('unscored', None),
    )
    assert f'Left out, since they were scored with {words}.' in lines(result)


def test_the_history_is_of_the_ruling_validation_id_and_a_guess_stays_without_a_scored_file():
    rows = [
        start('a'),
        replace(scored(1, 0.9), validation_id='x'),
        scored(2, 0.5),
        file('2.pth', None),
    ]
    result = ranking_of(*rows)
    assert (result.history, result.best.path, summary(result)) == (rows[2:3], 'run/2.pth', ({}, {}))
    blank = ranking_of(start('a'), file('1', None), file('0', None, None, 'swa_'))
    assert (blank.validation_id, blank.files, blank.history, blank.best.step) == ('y', [], [], 1)
