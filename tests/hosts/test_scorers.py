"""`search`, soups and `compare` through a Scorer or a Trainer."""

import shutil
from itertools import zip_longest

import numpy as np
import pytest
import torch
from support.hosts import host_named
from support.plain import Net, batches, loss_of, points, snapshot
from support.reference import assert_same

import mmavg


def errors_on(split, name='loss', size=None):
    batch = torch.utils.data.default_collate(points(split, size))
    return lambda model: {name: getattr(model, 'net', model)(**batch)}


def refresh(model):
    getattr(model, 'net', model)(**next(iter(batches('train', 32))))


def wobbling_run(name, folder, rate=0.3):
    """A run without mmavg that keeps every checkpoint, what scores it, and how its files open."""
    host = host_named(name)
    if name == 'transformers':
        from support.on_transformers import trainer_in

        trainer = trainer_in(folder, save_total_limit=None, num_train_epochs=8, learning_rate=rate)
        trainer.train()
        return trainer, host.open
    from support import on_lightning as on

    trainer = on.trainer_in(
        folder, on.ModelCheckpoint(save_top_k=-1), max_epochs=round(8 * 0.3 / rate)
    )
    trainer.fit(module := on.Module(), batches('train'), batches('val'))
    return mmavg.Scorer(module, errors_on('val'), errors_on('other'), refresh), host.open


@pytest.mark.parametrize('name', ['lightning', 'transformers'])
def test_a_run_without_mmavg_is_searched_compared_and_shipped(tmp_path, name):
    scorer, opened = wobbling_run(name, folder := tmp_path / 'run')
    before, weights = mmavg.report(folder), snapshot(scorer.model)
    test = dict(test_dataset=points('other')) if name == 'transformers' else {}
    found = mmavg.search(scorer, folder, **test)
    assert_same(snapshot(scorer.model), weights)
    key, (winner,) = found.key, folder.rglob('swa_search_best*')
    assert key == before.key and found.baseline['val'][key] == pytest.approx(before.deploy.score)
    assert 'BatchNorm refreshed' in found.candidates[-1]['name']
    for split, data in (('val', 'val'), ('test', 'other')):
        gain = loss_of(opened(winner), data) - loss_of(opened(before.deploy.path), data)
        assert found.difference[split] == pytest.approx(gain, abs=1e-6)
    assert f', {gain:+.4f} against {found.baseline["name"]}.' in str(found)
    assert f'\nUse {winner}: ' in str(found) and found.difference['val'] < 0

    compared = mmavg.compare(scorer, before.deploy.path, winner)
    assert compared.difference == pytest.approx(found.difference['val'], abs=1e-6)
    folder = shutil.move(folder, tmp_path / 'moved')
    after = mmavg.report(folder)
    assert after.validations == before.validations and len(after.tests) == 2
    shipped = mmavg.export(folder, tmp_path / f'model{winner.suffix}')
    assert loss_of(opened(shipped.path)) == pytest.approx(shipped.score)
    assert shipped.score == after.deploy.score == pytest.approx(found.deploy.score)
    assert shipped.score <= before.deploy.score


@pytest.mark.parametrize('name', ['lightning', 'transformers'])
def test_a_soup_opens_in_the_trainer_of_its_runs(tmp_path, name):
    (_, _), (scorer, opened) = (wobbling_run(name, tmp_path / str(r), r) for r in (0.2, 0.3))
    runs = [tmp_path / '0.2', tmp_path / '0.3']
    found = mmavg.search(scorer, *runs, out_dir=tmp_path / 'soup')
    assert len(found.candidates) == 4 and mmavg.report(tmp_path / 'soup').deploy == found.deploy
    assert found.deploy.score <= min(mmavg.report(run).deploy.score for run in runs) * 1.000001
    assert loss_of(opened(found.deploy.path)) == pytest.approx(found.deploy.score)


def test_a_trainer_that_has_not_trained_scores_as_the_run_s_own(tmp_path):
    own, _ = wobbling_run('transformers', folder := tmp_path / 'run')
    from support.on_transformers import trainer_in

    twin = shutil.copytree(folder, tmp_path / 'twin')
    found, expected = mmavg.search(trainer_in(tmp_path / 'new'), folder), mmavg.search(own, twin)
    for ours, theirs in zip_longest(found.candidates, expected.candidates):
        assert (ours['name'], ours['val']) == (theirs['name'], pytest.approx(theirs['val']))
    compared = mmavg.compare(trainer_in(tmp_path / 'new'), folder / 'checkpoint-4', folder)
    assert compared.scores[1] == pytest.approx(found.deploy.score)


def test_a_search_by_another_score_rules_and_the_run_s_best_file_competes(tmp_path):
    scorer, opened = wobbling_run('lightning', tmp_path)
    before = mmavg.report(tmp_path)
    closeness = lambda model: {'accuracy': -errors_on('other')(model)['loss']}  # noqa: E731
    found = mmavg.search(mmavg.Scorer(scorer.model, closeness), tmp_path, budget=1)
    after = mmavg.report(tmp_path)
    assert (after.key, after.deploy, after.validations) == (
        'accuracy',
        found.deploy,
        before.validations,
    )
    assert after.deploy.score >= -loss_of(opened(before.deploy.path), 'other') - 1e-6
    assert len(found.candidates) == 2  # The last and the best checkpoint, whatever the budget.


def test_a_scorer_s_earlier_scores_are_never_reused(tmp_path):
    for epoch in (1, 2):
        torch.save(Net().state_dict(), tmp_path / f'epoch_{epoch}.pth')
    for split in ('val', 'other'):
        found = mmavg.search(mmavg.Scorer(Net(), errors_on(split)), tmp_path)
        assert found.winner['val']['loss'] == pytest.approx(loss_of(Net(), split))


@pytest.fixture
def files(tmp_path):
    for name, offset in (('a', 0), ('b', 0.3)):
        (net := Net()).head.bias.data += offset
        torch.save(net.state_dict(), tmp_path / f'{name}.pth')
    return tmp_path / 'a.pth', tmp_path / 'b.pth'


def test_a_value_for_each_example_gives_the_interval_of_the_paired_differences(files):
    evaluate, errors = errors_on('val', size=4000), []
    found = mmavg.compare(mmavg.Scorer(Net(), evaluate), *files, draws=4000)
    for path in files:
        (net := Net()).load_state_dict(torch.load(path))
        errors.append(evaluate(net.eval())['loss'].detach().double())
    differences = errors[1] - errors[0]
    mean, half = differences.mean().item(), 1.96 * differences.std().item() / 4000**0.5
    assert found.difference == pytest.approx(mean)
    assert found.interval == pytest.approx([mean - half, mean + half], abs=0.08 * half)
    better = 'A' if mean > 0 else 'B'
    assert abs(mean) > half and str(found).endswith(f'{better} is better.')
    assert (
        mmavg.compare(mmavg.Scorer(Net(), lambda m: {'loss': loss_of(m)}), *files).interval is None
    )


@pytest.mark.parametrize('kind', [list, np.array, torch.tensor])
def test_right_and_wrong_answers_are_values_too(files, kind):
    scorer = mmavg.Scorer(Net(), lambda model: {'accuracy': kind([True, False, True, True])})
    found = mmavg.compare(scorer, *files)
    assert (found.scores, found.interval) == ([0.75, 0.75], [0, 0])


@pytest.mark.parametrize(
    'subject, settings, words',
    [
        (Net(), {}, r'mmavg.Scorer\(model, evaluate\)'),
        (mmavg.Scorer(Net(), errors_on('val')), dict(split='test'), "needs a Scorer's test"),
        (mmavg.Scorer(Net(), lambda model: 0.5), {}, 'returned float, not a dict'),
        (mmavg.Scorer(torch.nn.Linear(1, 1), errors_on('val')), {}, 'does not fit the model'),
        (
            mmavg.Scorer(Net(), errors_on('val')),
            dict(config_b=mmavg.Scorer(Net(), errors_on('val', size=9))),
            'A was scored on 8 examples and B on 9',
        ),
    ],
    ids=['a model', 'no test', 'a number', 'another model', 'other examples'],
)
def test_what_cannot_score_is_named(files, subject, settings, words):
    with pytest.raises(mmavg.InputError, match=words):
        mmavg.compare(subject, *files, **settings)
