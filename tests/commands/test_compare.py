"""compare on a detector whose detections are known, scored by the real CocoMetric."""

import json
import shutil
import sys

import numpy as np
import pytest
import torch
from mmengine.model import BaseModel
from mmengine.registry import DATASETS, MODELS
from support.commands import as_json, error_of, mmavg, saved
from support.runs import Case, build, load, toy_config
from support.toy import Toy

from mmavg import InputError, compare, report
from mmavg.commands.coco_matches import ClassMatches, Matches
from mmavg.commands.compare import paired_interval
from mmavg.utils import text

IMAGES, CLASSES = 40, ('cat', 'dog')


@DATASETS.register_module()
class Numbers:
    metainfo = dict(classes=CLASSES)

    def __init__(self, cumulative_sizes=None):
        if cumulative_sizes:  # As a ConcatDataset of two.
            self.metainfo = [dict(self.metainfo, cumulative_sizes=cumulative_sizes)] * 2

    def __len__(self):
        return IMAGES

    def __getitem__(self, index):
        return dict(number=index)


@MODELS.register_module()
class Finder(BaseModel):
    """Image n has one object of the class n % 2. Of each class it finds the first `found`."""

    def __init__(self, found=(0, 0)):
        super().__init__()
        self.found = torch.nn.Parameter(torch.tensor(found, dtype=torch.float32))

    def forward(self, number, mode='predict'):
        if mode == 'loss':
            return dict(loss=0 * self.found.sum())
        return [self._sample(int(each)) for each in number]

    def _sample(self, number):
        count = int(number // 2 < self.found[number % 2])
        found = dict(
            bboxes=torch.tensor([[0.0, 0, 10, 10]])[:count],
            scores=torch.ones(count),
            labels=torch.full((count,), number % 2),
        )
        return dict(img_id=number, ori_shape=(20, 20), pred_instances=found)


def recall_as_ap(found):
    """Precision is 1 up to the recall, at 101 levels of it."""
    return np.mean(np.linspace(0, 1, 101) <= found / (IMAGES / 2))


class Setup:
    def __init__(self, folder):
        self.folder, self.labels = folder, folder / 'val.json'
        self.write_labels(first_id=1)

    def write_labels(self, first_id):
        box = dict(bbox=[0, 0, 10, 10], area=100, iscrowd=0)
        content = dict(
            info={},
            images=[dict(id=n) for n in range(IMAGES)],
            categories=[dict(id=n, name=name) for n, name in enumerate(CLASSES)],
            annotations=[
                dict(box, id=first_id + n, image_id=n, category_id=n % 2) for n in range(IMAGES)
            ],
        )
        self.labels.write_text(json.dumps(content))

    def config(self, **metric):
        data = dict(
            dataset=dict(type='Numbers'),
            batch_size=IMAGES,
            sampler=dict(type='DefaultSampler', shuffle=False),
        )
        evaluator = dict(type='mmdet.CocoMetric', ann_file=str(self.labels), **metric)
        loaders = {f'{split}_dataloader': data for split in ('train', 'val', 'test')}
        return toy_config(
            self.folder / 'run',
            epochs=1,
            model=dict(type='Finder'),
            val_evaluator=evaluator,
            **loaders,
        )

    def file(self, *found):
        path = self.folder / f'{found}.pth'
        torch.save(dict(state_dict=Finder(found).state_dict()), path)
        return path


@pytest.fixture
def setup(tmp_path):
    return Setup(tmp_path)


@pytest.mark.det
def test_the_better_file_is_named_with_unrounded_scores_and_signed_classes(setup):
    worse, better = setup.file(5, 13), setup.file(19, 12)
    forward, backward = (
        compare(setup.config(), worse, better),
        compare(setup.config(), better, worse),
    )
    cat, dog = recall_as_ap(19) - recall_as_ap(5), recall_as_ap(12) - recall_as_ap(13)
    assert forward.scores[0] == pytest.approx((recall_as_ap(5) + recall_as_ap(13)) / 2, abs=1e-9)
    assert forward.classes == pytest.approx(dict(cat=cat, dog=dog)) and cat > 0 > dog
    assert forward.difference == pytest.approx((cat + dog) / 2) == -backward.difference
    assert 0 < forward.interval[0] < forward.difference < forward.interval[1]
    assert backward.interval == pytest.approx([-end for end in forward.interval[::-1]])
    assert str(forward).endswith('B is better.') and str(backward).endswith('A is better.')
    assert (
        f'| cat           | {recall_as_ap(5):.3f} | {recall_as_ap(19):.3f} | {cat:+.3f}  |'
        in str(forward)
    )
    low, high = forward.interval
    assert f'is {forward.difference:+.3f}, with the 95% interval {low:+.3f} to {high:+.3f}' in str(
        forward
    )


@pytest.mark.det
def test_draws_are_paired_so_one_image_is_no_evidence(setup):
    same = compare(setup.config(), setup.file(10, 10), setup.file(10, 10))
    assert same.interval == [0, 0] and str(same).endswith(': it may be noise.')
    close = compare(setup.config(), setup.file(10, 10), setup.file(11, 10))
    assert close.interval[0] == 0 < close.interval[1] < 0.1 and 'may be noise' in str(close)


@pytest.mark.det
@pytest.mark.parametrize(
    'metric', [{}, dict(classwise=True), dict(proposal_nums=(1, 10, 100))], ids=str
)
def test_scores_are_the_log_s_also_where_pycocotools_miscounts(setup, capsys, metric):
    setup.write_labels(first_id=0)
    logged = build(setup.config(**metric), model=Finder((9, 9))).val()['coco/bbox_mAP']
    file = setup.file(9, 9)
    with text.printing():
        result = compare(setup.config(**metric), file, file)
    assert round(result.scores[0], 3) == logged < recall_as_ap(9) - 0.01
    assert 'has the id 0' in capsys.readouterr().err


@pytest.mark.det
def test_an_interval_is_recorded_from_the_run_s_own_side(setup):
    cfg = setup.config()
    cfg.default_hooks.swa = dict(type='mmavg.SWAHook')
    build(cfg, model=Finder((5, 5))).train()
    result = compare(cfg, cfg.work_dir, setup.file(19, 19))
    (row,) = report(cfg.work_dir).tests
    assert row['interval'] == [-end for end in result.interval[::-1]]
    assert (row['score'], row['difference']) == (result.scores[0], -result.difference)
    result = compare(cfg, setup.file(19, 19), cfg.work_dir)
    assert report(cfg.work_dir).tests[0]['interval'] == result.interval


@pytest.mark.det
@pytest.mark.parametrize('content', [b'\xff\xfe{}', b'{"images": [', None])
def test_a_bad_annotation_file_gives_one_line(setup, tmp_path, capsys, content):
    unlabelled = setup.labels.read_bytes().replace(b'"annotations"', b'"notes"')
    setup.labels.write_bytes(content or unlabelled)
    config, file = saved(setup.config(), tmp_path / 'config.py'), setup.file(9, 9)
    assert str(setup.labels) in error_of(capsys, 'compare', config, file, file)


def finding(hits):
    """One object in each image, of which `hits` are found: the AP is nearly their share."""
    (images,) = torch.where(torch.from_numpy(hits))
    outcomes, objects = torch.ones(1, len(images)), torch.ones(len(hits), dtype=torch.int32)
    return Matches(['thing'], [ClassMatches(images, outcomes, objects)], False)


def test_the_interval_covers_a_known_difference_95_times_in_100():
    random, covered = np.random.default_rng(0), []
    for _ in range(300):
        difficulty = random.random(100)
        first, second = difficulty < 0.5, (difficulty > 0.1) & (difficulty < 0.7)
        low, high = paired_interval(finding(first), finding(second), 200)
        covered.append(low <= 0.1 <= high)
    assert 0.915 < np.mean(covered) < 0.98
    # That of a paired difference of shares: each image gives -1, 0 or 1.
    spread = np.std(second.astype(int) - first) / 10
    low, high = paired_interval(finding(first), finding(second), 4000)
    assert high - low == pytest.approx(2 * 1.96 * spread, rel=0.08)


@pytest.mark.det
def test_of_several_data_sets_the_best_file_s_key_is_compared(setup):
    cfg, halves = setup.config(), [IMAGES // 2, IMAGES]
    metrics = [cfg.val_evaluator, cfg.val_evaluator]
    cfg.val_evaluator = dict(
        type='mmdet.MultiDatasetsEvaluator', metrics=metrics, dataset_prefixes=['first', 'second']
    )
    cfg.val_dataloader.dataset = dict(type='Numbers', cumulative_sizes=halves)
    logged = build(cfg, model=Finder((12, 12))).val()
    result = compare(cfg, setup.file(12, 12), setup.file(20, 20))
    assert result.key == 'first/coco/bbox_mAP' and result.interval == [0, 0]
    assert round(result.scores[0], 3) == logged[result.key] != logged['second/coco/bbox_mAP']


@MODELS.register_module()
class TeacherAndStudent(BaseModel):
    def __init__(self, teacher=(0, 0), student=(0, 0), semi_test_cfg=None):
        super().__init__()
        self.teacher, self.student = Finder(teacher), Finder(student)
        self.semi_test_cfg = semi_test_cfg

    def forward(self, number, mode='predict'):
        return getattr(self, self.semi_test_cfg['predict_on'])(number)


@pytest.mark.det
@pytest.mark.parametrize('half, sign', [('teacher', 1), ('student', -1)])
def test_of_a_teacher_and_its_student_the_one_that_ships_is_compared(setup, tmp_path, half, sign):
    cfg = setup.config()
    cfg.model = dict(type='TeacherAndStudent', semi_test_cfg=dict(predict_on=half))
    cfg.val_cfg = dict(type='mmdet.TeacherStudentValLoop')
    for name, found in (('a', [(2, 2), (19, 19)]), ('b', [(18, 18), (3, 3)])):
        torch.save(TeacherAndStudent(*found).state_dict(), tmp_path / f'{name}.pth')
    result = compare(cfg, tmp_path / 'a.pth', tmp_path / 'b.pth')
    assert result.key == f'{half}/coco/bbox_mAP'
    assert all(sign * value > 0.5 for value in (result.difference, *result.interval))


@pytest.mark.parametrize('rule, lower', [('less', ' Lower is better.'), ('greater', '')])
def test_another_metric_is_compared_on_the_asked_split_and_noted_in_both_runs(
    tmp_path, rule, lower
):
    runs = [Case('swa', 'epoch', tmp_path / name) for name in 'ab']
    for run in runs:
        run.train(epochs=1, val_evaluator__script=[{'mAP': 1, 'size': 1}] * 2)
    a, b = (str(run.checkpoint(1)) for run in runs)
    options = {'test_evaluator.script': [{'mAP': 0, 'size': size} for size in (3, 5)]}
    settings = dict(split='test', metric='size', rule=rule, cfg_options=options, draws=100_000)
    result = compare(runs[0].config(), a, b, **settings)
    assert (result.key, result.scores, result.interval, result.classes) == (
        'toy/size',
        [3, 5],
        None,
        {},
    )
    assert str(result).splitlines() == [
        f'A: {a}',
        f'B: {b}',
        '|          | A      | B      | B - A   |',
        '|----------|--------|--------|---------|',
        '| toy/size | 3.0000 | 5.0000 | +2.0000 |',
        f"B - A is +2.0000.{lower} That is the plain difference: an interval needs COCO's box or "
        'mask AP, or a value for each example.',
    ]
    for run, expected in zip(runs, ([3, b, -2], [5, a, 2])):
        (row,) = report(run.folder).tests
        assert [row[name] for name in ('split', 'key', 'score', 'against', 'difference')] == [
            'test',
            'toy/size',
            *expected,
        ]


def test_without_a_flag_the_key_is_the_config_s_and_then_the_run_s(swa, tmp_path, capsys):
    script = dict(val_evaluator__script=[{'mAP': 1, 'recall': 1, 'f1': 1}] * 2)
    swa.train(epochs=1, hook=dict(eval_hook=dict(save_best='recall')), **script)
    stranger = shutil.copy(swa.checkpoint(1), tmp_path / 'stranger.pth')
    for files in ((swa.folder, stranger), (stranger, swa.folder)):
        assert compare(swa.config(**script), *files).key == 'toy/recall'
    for key, found in (('f1', 'toy/f1'), ('AP50', 'toy/mAP')):
        cfg = swa.config(default_hooks__checkpoint__save_best=key, **script)
        with text.printing():
            assert compare(cfg, *files).key == found
    output = capsys.readouterr()
    assert "Cannot follow 'AP50'" in output.err and f'Scored {stranger}' in output.out


@pytest.mark.parametrize(
    'settings, words',
    [
        (dict(draws=39), '--draws must be an integer of at least 40'),
        (dict(draws=100_001), '--draws takes up to 100000'),
        (dict(split='train'), "--split must be 'val' or 'test'"),
        (dict(cfg_options={'val_evaluator.script': [{}]}), 'no score for .*a.pth.* the val split'),
        (dict(cfg_options={'val_evaluator.script': [1, -1]}), 'no score for .*b.pth'),
        (dict(cfg_options={'model.outputs': 2}), 'a.pth does not fit'),
    ],
)
def test_what_cannot_be_compared_is_named(swa, tmp_path, settings, words):
    for name in 'ab':
        torch.save(Toy().state_dict(), tmp_path / f'{name}.pth')
    with pytest.raises(InputError, match=words):
        compare(swa.config(), tmp_path / 'a.pth', tmp_path / 'b.pth', **{'draws': 40, **settings})


def test_a_stock_ema_s_file_is_scored_as_its_average_and_trust_is_asked_for(swa):
    logged = swa.train(hook=None, epochs=1, custom_hooks=[dict(type='EMAHook')]).recorder.metrics
    torch.save({**load(path := swa.checkpoint(1)), 'note': shutil.copy}, path)
    with pytest.raises(InputError, match='trust'):
        compare(swa.config(), path, path)
    assert (
        compare(swa.config(), path, path, trust_checkpoints=True).scores[0] == logged[0]['toy/mAP']
    )


@pytest.mark.det
def test_a_split_that_is_only_formatted_is_refused(setup):
    cfg = setup.config(format_only=True, outfile_prefix=str(setup.folder / 'dump'))
    with pytest.raises(InputError, match='The val evaluator has format_only=True'):
        compare(cfg, setup.file(1, 1), setup.file(1, 1))


@pytest.mark.det
def test_without_both_files_matches_there_is_no_interval(setup, monkeypatch):
    module = sys.modules['mmavg.commands.compare']
    finders = iter([module.matches_behind, lambda *_: None])
    monkeypatch.setattr(module, 'matches_behind', lambda *found: next(finders)(*found))
    assert compare(setup.config(), setup.file(1, 1), setup.file(9, 9)).interval is None


@pytest.mark.det
@pytest.mark.parametrize(
    'old, new, words',
    [('"dog"', '"dog "', "category 'dog '"), ('[0, 0, 10, 10]', '[0, 0, "n/a", 10]', "'n/a'")],
)
def test_a_flaw_in_the_labels_is_named(setup, tmp_path, capsys, old, new, words):
    setup.labels.write_text(setup.labels.read_text().replace(old, new, 1))
    config = saved(setup.config(), tmp_path / 'config.py')
    for command in (('compare', config, setup.file(1, 2), setup.file(3, 4)), ('train', config)):
        line = error_of(capsys, *command)
        assert words in line and str(setup.labels) in line


@pytest.mark.det
@pytest.mark.parametrize(
    'old, new, words',
    [('{', '\ufeff{', 'BOM'), ('}]}', '}', 'JSONDecodeError'), ('"image_id"', '"img"', 'image_id')],
)
def test_labels_that_cannot_be_read_are_named(setup, tmp_path, capsys, old, new, words):
    setup.labels.write_text(setup.labels.read_text().replace(old, new, 1), encoding='utf-8')
    config = saved(setup.config(), tmp_path / 'config.py')
    for command in (('compare', config, setup.file(1, 2), setup.file(3, 4)), ('train', config)):
        line = error_of(capsys, *command)
        assert words in line and f'Cannot read the annotation file {setup.labels}' in line


@pytest.mark.det
def test_labels_of_another_layout_are_not_blamed_for_broken_coco_labels(setup, tmp_path, capsys):
    (other := tmp_path / 'list.json').write_text('[1, 2]')
    setup.labels.write_text(setup.labels.read_text().replace('"image_id"', '"img"'))
    cfg = setup.config()
    cfg.train_dataloader = dict(cfg.train_dataloader, collate_fn=dict(ann_file=str(other)))
    line = error_of(capsys, 'compare', saved(cfg, tmp_path / 'c.py'), setup.file(1), setup.file(3))
    assert str(setup.labels) in line


def test_each_side_can_be_scored_under_its_own_config(tmp_path, capsys):
    configs, scores = [], []
    for name, outputs in (('a', 1), ('b', 2)):
        cfg = toy_config(tmp_path / name, epochs=1, model__outputs=outputs)
        mmavg('train', path := saved(cfg, tmp_path / f'{name}.py'))
        configs.append(path)
        scores.append(as_json(capsys, 'report', tmp_path / name)['deploy']['score'])
    command = 'compare', configs[0], tmp_path / 'a', tmp_path / 'b'
    assert '--config-b' in error_of(capsys, *command)
    assert as_json(capsys, *command, '--config-b', configs[1])['scores'] == scores


@pytest.mark.det
def test_another_config_keeps_the_interval_only_on_the_same_labels(setup, tmp_path, capsys):
    (tmp_path / 'other').mkdir()
    other, config = Setup(tmp_path / 'other'), saved(setup.config(), tmp_path / 'a.py')
    command = 'compare', config, setup.file(1, 2), setup.file(3, 4)
    own = '--config-b', saved(other.config(), tmp_path / 'b.py')
    assert as_json(capsys, *command, *own) == as_json(capsys, *command)
    other.write_labels(first_id=5)
    assert 'other annotations' in error_of(capsys, *command, *own)
    assert as_json(capsys, *command, *own, '--allow-mismatch')['interval'] is None


def test_two_calls_within_one_second_both_work(swa, monkeypatch):
    swa.train(epochs=2)
    monkeypatch.setattr('mmengine.runner.runner.time.time', lambda: 10**9)
    first, second = (compare(swa.config(), swa.checkpoint(1), swa.checkpoint(2)) for _ in range(2))
    assert first.difference == second.difference != 0
