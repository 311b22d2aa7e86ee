"""Reading, writing and joining a record's rows."""

import json
from dataclasses import make_dataclass, replace
from datetime import datetime

import pytest

from mmavg import InputError
from mmavg.utils.fingerprints import fingerprint
from mmavg.workdir import rows
from mmavg.workdir.earlier_releases import with_validation_ids
from mmavg.workdir.reading import read_record
from mmavg.workdir.record import RunRecord, time_of
from mmavg.workdir.rows import (
    Evaluation,
    File,
    Milestone,
    Problem,
    Start,
    Validation,
    append_rows,
    best_stem,
    format_rows,
    parse_rows,
)
from mmavg.workdir.validation_id import ValidationSetup

START = Start(
    'a', 'a', 'epoch', rule='less', time=5.0, validation_id='y', setup=ValidationSetup(files=['x'])
)
SCORED = Validation('a', 'a', 'raw', 1, {'mAP': 1}, 1, 4, validation_id='y')
FILE = File('a', 'a', 'raw', 0, 'epoch_1.pth', '1-a', 4)
ROWS = [
    START,
    SCORED,
    FILE,
    Problem('a', 1, 'Ouch é.'),
    Milestone('a', 1, 1, None, 'epoch', 0.1),
    Evaluation('x', '1-a', 'test', 'mAP', {'mAP': 0.5}, 'y', 0.1, [0, 0.2]),
]


def record_of(folder, *rows):
    record = RunRecord(folder)
    record.add(*rows)
    return record


def test_rows_come_back_as_they_were_written_also_after_a_cut_one(tmp_path):
    path = tmp_path / 'mmavg_record.jsonl'
    append_rows(tmp_path, ROWS[:2])
    append_rows(tmp_path, ROWS[2:3])
    assert path.read_text() == format_rows(ROWS[:3])
    path.write_text(path.read_text() + '\n')
    assert read_record(tmp_path) == record_of(tmp_path, *ROWS[:3])
    path.write_bytes(path.read_bytes() + b'{\xff')
    append_rows(tmp_path, ROWS[3:])
    assert read_record(tmp_path) == replace(record_of(tmp_path, *ROWS), is_damaged=True)
    assert json.loads(format_rows([FILE]))['weights'] == 'raw'


@pytest.mark.parametrize('orphan', [SCORED, FILE])
def test_a_row_without_its_start_marks_the_record_as_damaged(tmp_path, orphan):
    append_rows(tmp_path, [START, replace(orphan, start='gone')])
    assert read_record(tmp_path).is_damaged


@pytest.mark.parametrize(
    'row, change',
    [
        (SCORED, dict(format='1')),
        (SCORED, dict(row='other')),
        (SCORED, dict(step=1.5)),
        (SCORED, dict(metrics={'mAP': 'high'})),
        (SCORED, dict(metrics=[1])),
        (START, dict(rule='max')),
        (START, dict(measure='x')),
        (START, dict(measure={'files': [1]})),
        (START, dict(measure={'files': 'x'})),
    ],
)
def test_a_value_of_another_type_costs_its_row_alone(row, change):
    stored = json.dumps({**json.loads(format_rows([row])), **change})
    assert parse_rows(f'{stored}\n[1]\n{"[" * 9999}\n{format_rows([FILE])}', '') == [FILE]


def test_a_row_may_lack_its_last_fields_and_have_unknown_ones_but_no_gap():
    stored = json.loads(format_rows([replace(START, rule='greater')]))
    first = dict(list(stored.items())[:11], future=1)
    assert parse_rows(json.dumps(first), '') == [Start('a', 'a', 'epoch', rule='greater')]
    assert parse_rows(json.dumps(dict(first, kind='training')), '') == []


@pytest.mark.parametrize('row', ROWS, ids=lambda row: type(row).__name__)
def test_a_new_field_with_a_default_leaves_the_stored_rows_readable(row, monkeypatch):
    kind = type(row)
    grown = make_dataclass(kind.__name__, [('added', int, 7)], bases=(kind,), frozen=True)
    monkeypatch.setitem(rows._ROW_TYPES, kind.__name__.lower(), grown)
    assert parse_rows(format_rows([row]), '') == [grown(**vars(row), added=7)]


def test_a_newer_format_is_refused_by_name(tmp_path):
    (tmp_path / 'mmavg_record.jsonl').write_text('{"format": 99}')
    with pytest.raises(InputError, match='mmavg_record.jsonl'):
        read_record(tmp_path)
    with pytest.raises(InputError, match='that file'):
        parse_rows('{"format": 99}', 'that file')


def test_starts_are_in_the_order_of_their_times_which_never_go_back(tmp_path):
    stamp = datetime(2026, 1, 2, 3, 4, 5).timestamp()
    assert (time_of('20260102_030405'), time_of('first_try')) == (stamp, 0)
    logged, blind = Start('b', 'b', 'epoch', '20260102_030405'), Start('c', 'c', '', kind='search')
    record = record_of(tmp_path, logged, blind, START)
    assert list(record.starts) == ['a', 'b', 'c'] and record.latest.id == 'b'
    assert stamp == record.starts['b'].time < record.starts['c'].time < stamp + 0.01


def test_starts_of_an_earlier_release_share_a_validation_id_by_set_up_or_by_the_last_run(tmp_path):
    old = [('a', 'a', 's'), ('b', 'b', None), ('f', 'a', 'u'), ('d', 'c', 's')]
    old.insert(1, ('c', 'c', 't'))
    starts = [Start(name, run, 'epoch', old_setup=setup) for name, run, setup in old]
    record = record_of(tmp_path, *starts, Start('e', 'c', 'epoch', validation_id='y'))
    ids = {name: start.validation_id for name, start in with_validation_ids(record).starts.items()}
    assert ids == dict(a='s', b='b', c='s', d='s', e='y', f='u')


def test_a_history_follows_its_lineage_up_to_each_resume(tmp_path):
    second = replace(START, id='b', parent='a', step=3, validation_id='z')
    third = replace(START, id='c', parent='b', step=2)
    kept = [SCORED, replace(SCORED, step=2, validation_id='z'), replace(SCORED, start='c', step=3)]
    kept += [replace(kept[2], is_final=True, label=label) for label in 'pq']
    outdated = [replace(SCORED, step=3), replace(SCORED, start='other', step=0)]
    outdated.append(replace(kept[2], label='scored before'))
    marks = [Milestone(name, step, 0, 0, '') for name, step in (('a', 2), ('a', 3), ('x', 0))]
    record = record_of(tmp_path, replace(START, parent='c'), second, third, *marks)
    record.add(*outdated, *kept[2:], *kept[:2])
    assert record.history(third) == kept and record.history(third, 'z') == kept[1:2]
    assert (
        record.history(third, 'y') == kept[:1] + kept[2:]
        and record.milestones_of(third) == marks[:1]
    )


def test_a_checkpoint_has_its_iteration_s_scores_once_for_each_validation_id(tmp_path):
    again = replace(SCORED, metrics={'mAP': 2}, validation_id='z')
    others = (
        replace(SCORED, tag='swa_', metrics={'mAP': 9}),
        replace(SCORED, iteration=None, step=7),
    )
    unscored = replace(FILE, path='other.pth', iteration=None)
    blank = replace(FILE, path='swa_model_1.pth', metrics={}, validation_id='y')
    average = replace(FILE, path='swa_best.pth', metrics={'mAP': 3}, validation_id='y')
    files = replace(FILE, start='gone'), FILE, unscored, blank, average
    assert record_of(tmp_path, START, SCORED, again, *others, *files).scored_files() == [
        replace(FILE, step=1, metrics={'mAP': 1}, validation_id='y'),
        replace(FILE, step=1, metrics={'mAP': 2}, validation_id='z'),
        unscored,
        replace(blank, metrics=None, validation_id=None),
        replace(average, validation_id='y'),
    ]


def test_of_a_remote_file_only_the_latest_row_counts(tmp_path):
    first, second = (replace(FILE, path='s3://x', fingerprint=each) for each in 'ab')
    record = record_of(tmp_path, START, first, second)
    assert record.scored_files() == [second] and not record.exists(second)
    assert replace(record, exists_remotely=lambda path: path == 's3://x').exists(second)
    assert record.locate(second) == record.stored_path('s3://x') == 's3://x'


def test_a_file_counts_while_it_is_as_it_was_written(tmp_path):
    (path := tmp_path / 'epoch_1.pth').write_text('weights')
    now = replace(FILE, fingerprint=fingerprint(path))
    record = record_of(tmp_path, START, FILE, now)
    assert record.on_disk().files == [now] and record.locate(now) == str(path)
    assert record.stored_path(tmp_path / 'a/../b/c') == 'b/c'
    assert record.stored_path(tmp_path.parent / 'c') == str(tmp_path.parent / 'c')
    stems = [best_stem(tag) for tag in ('raw', 'stock EMA', 'v1.2_')]
    assert stems == ['raw_best', 'stock_ema_best', 'v1.2_best']
    assert replace(FILE, tag='v1.2_', path='v1.2_best').is_best_file and not FILE.is_best_file


def test_an_endless_line_is_read_in_parts(monkeypatch):
    monkeypatch.setattr('mmavg.workdir.rows._LONGEST_LINE', 99)
    assert parse_rows(format_rows([START, ROWS[3]]), '') == [ROWS[3]]


def test_a_record_of_one_byte_costs_no_row(tmp_path):
    (tmp_path / 'mmavg_record.jsonl').write_text('{')
    append_rows(tmp_path, [START])
    assert read_record(tmp_path).starts == {'a': START}
