import json
import random
from pathlib import Path

import pytest
from support.commands import as_json, error_of, mmavg, printed, saved
from support.runs import NOISY, Case, averaged, loader
from support.toy import At, Fit, Toy

from mmavg.cli import main
from mmavg.commands.search.budget import BudgetedSearch
from mmavg.commands.search.recipes import explore
from mmavg.workdir.metrics import Criterion


@pytest.fixture
def search(tmp_path):
    case = Case('swa', 'iter', tmp_path / 'run')
    case.train(hook=None, optim_wrapper__optimizer__lr=0.3)

    def run(*options, **settings):
        mmavg('search', saved(case.config(**settings), tmp_path / 'cfg.py'), case.folder, *options)
        return json.loads((case.folder / 'swa_search.json').read_text())

    run.case, run.best = case, case.folder / 'swa_search_best.pth'
    return run


def count_calls(monkeypatch, owner, name, interrupt_at=None):
    calls, original = [], getattr(owner, name)

    def counted(*args, **kwargs):
        if len(calls) + 1 == interrupt_at:
            raise KeyboardInterrupt
        calls.append(1)
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, counted)
    return calls


@pytest.mark.parametrize('update_bn', [0, 2])
def test_the_winner_is_the_best_and_its_file_gives_its_score(
    search, capsys, monkeypatch, update_bn
):
    logs, builds = set(search.case.folder.glob('*/')), count_calls(monkeypatch, Toy, '__init__')
    result = search('--update-bn', update_bn)
    assert len(builds) == 1
    assert {path for path in search.case.folder.glob('*/') if path.is_dir()} <= logs
    assert {each['kind'] for each in result['candidates']} >= {'single', 'last', 'power', 'soup'}
    best = max(each['val']['toy/mAP'] for each in result['candidates'])
    averages = [each for each in result['candidates'] if each['kind'] != 'single']
    best_average = max(each['val']['toy/mAP'] for each in averages)
    assert averaged(search.best)['meta']['mmavg']['metrics'] == {'toy/mAP': best_average}
    winner = search.case.folder / result['winner']['file']
    output = capsys.readouterr().out
    assert 'selected on the validation data' in output and 'is the validation split' in output
    assert search.case.runner(load_from=str(winner)).val() == {'toy/mAP': best}
    assert (search.case.folder / 'swa_search.png').read_bytes().startswith(b'\x89PNG')


def test_a_different_test_split_scores_the_winner(search):
    other = dict(test_dataloader=loader(seed=2))
    winner = search('--budget', 3, **other)['winner']
    file = search.case.folder / winner['file']
    tested = search.case.runner(load_from=str(file), **other).test()
    assert winner['test'] == tested != winner['val']


def test_an_unlabelled_test_split_is_not_scored(search, capsys, monkeypatch):
    monkeypatch.setattr(Fit, 'format_only', True, raising=False)
    assert search('--budget', 2, test_dataloader=loader(seed=2))['winner']['test'] is None
    assert 'no labels' in capsys.readouterr().out


def test_an_interrupted_search_goes_on_until_something_changes(search, tmp_path, monkeypatch):
    config = saved(search.case.config(), tmp_path / 'cfg.py')
    with monkeypatch.context() as patch:
        count_calls(patch, Fit, 'compute_metrics', interrupt_at=4)
        assert main(['search', str(config), str(search.case.folder), '--budget', '8']) == 130
    calls = count_calls(monkeypatch, Fit, 'compute_metrics')
    assert (len(search('--budget', 8)['candidates']), len(calls)) == (
        8,
        6,
    )  # Of the first three, one checked the run's score.
    search('--budget', 8, val_dataloader=loader(seed=3), test_dataloader=loader(seed=3))
    assert len(calls) == 6 + 1 + 8


def test_a_truncated_checkpoint_is_left_out(search, capsys):
    search.case.checkpoint(6).write_bytes(b'PK')
    assert search('--budget', 1)['candidates'][0]['name'] == search.case.checkpoint(5).name
    assert f'Left out: {search.case.checkpoint(6)}' in capsys.readouterr().out


def test_a_stock_ema_is_a_candidate_too(swa, tmp_path):
    settings = dict(hook=None, custom_hooks=[dict(type='EMAHook', momentum=0.2)])
    logged = swa.train(**settings).recorder.metrics[-1]
    mmavg('search', saved(swa.config(**settings), tmp_path / 'cfg.py'), swa.folder, '--budget', 2)
    raw, stock = json.loads((swa.folder / 'swa_search.json').read_text())['candidates']
    assert raw['val'] != stock['val'] == logged


@pytest.mark.parametrize(
    'options, words',
    [
        (['--budget', 0], '--budget'),
        (['--metric', 'AP50'], 'toy/mAP'),
        (['--cfg-options', 'model.outputs=2'], 'head.weight'),
    ],
)
def test_a_bad_request_gives_one_line(search, tmp_path, capsys, options, words):
    config = saved(search.case.config(), tmp_path / 'cfg.py')
    assert words in error_of(capsys, 'search', config, search.case.folder, *options)
    assert not search.best.exists()


def explored(paths, budget, goodness):
    search = BudgetedSearch(
        budget, lambda each: {'y': goodness(each)}, lambda _: Criterion('y', 'greater')
    )
    explore(tuple(paths), [], [], False, search)
    return list(search.scores)


@pytest.mark.parametrize('seed', range(30))
def test_exploring_keeps_the_budget_and_repeats_nothing(seed):
    draw = random.Random(seed)
    paths = [Path(f'epoch_{number}.pth') for number in range(1, draw.randint(3, 40))]
    budget = draw.randint(1, 30)
    tried = explored(paths, budget, lambda each: draw.random())
    assert tried[0].paths == (paths[-1],)
    assert min(budget, len(paths)) <= len(tried) <= budget
    assert len({(each.paths, each.sigma_rel) for each in tried}) == len(tried)


def test_the_soup_is_greedy():
    values = {1: 0.8, 2: 5.0, 3: 1.3, 4: 9.0, 5: 0.4}

    def numbers(candidate):
        return [int(path.stem[6:]) for path in candidate.paths]

    def goodness(candidate):
        return -abs(sum(map(values.get, numbers(candidate))) / len(candidate.paths) - 1)

    tried = explored([Path(f'epoch_{number}.pth') for number in values], 99, goodness)
    soups = [numbers(each) for each in tried if each.kind == 'soup']
    assert soups == [[1, 3], [1, 3, 5], [1, 2, 3], [1, 3, 4]]


def test_a_hook_s_better_file_stays_the_best_file(swa, tmp_path, capsys):
    swa.train(**NOISY)
    config = saved(swa.config(**NOISY), tmp_path / 'cfg.py')
    before = as_json(capsys, 'report', swa.folder)['deploy']
    assert before['path'] == str(swa.best)
    assert f'Use {swa.best}: ' in printed(capsys, 'search', config, swa.folder, '--budget', 1)
    assert as_json(capsys, 'report', swa.folder)['deploy'] == before


@pytest.mark.parametrize('elsewhere', [False, True])
def test_a_better_winner_becomes_the_best_file_and_outlives_a_worse_one(
    swa, tmp_path, capsys, elsewhere
):
    swa.train(hook=None, **NOISY)
    out = tmp_path / 'out' if elsewhere else swa.folder
    command = (
        'search',
        saved(swa.config(**NOISY), tmp_path / 'cfg.py'),
        swa.folder,
        '--out-dir',
        out,
    )
    assert f'Use {out}/swa_search_best.pth: ' in printed(capsys, *command)
    deploy = as_json(capsys, 'report', swa.folder)['deploy']
    assert deploy['path'] == f'{out}/swa_search_best.pth'
    mmavg(*command, '--budget', 3)
    if not elsewhere:
        assert as_json(capsys, 'report', swa.folder)['deploy']['score'] == deploy['score']
    (kept,) = out.glob('kept/*/swa_search_best.pth')
    assert averaged(kept)['meta']['mmavg']['metrics'] == {'toy/mAP': deploy['score']}


def test_scores_on_other_data_stay_out_of_the_best_file(swa, tmp_path, capsys):
    swa.train(val_dataloader=loader(seed=5, size=8))
    before = as_json(capsys, 'report', swa.folder)['deploy']
    config = saved(swa.config(val_dataloader=loader(seed=0)), tmp_path / 'cfg.py')
    assert 'scores differently' in printed(capsys, 'search', config, swa.folder, '--budget', 3)
    assert as_json(capsys, 'report', swa.folder)['deploy'] == before


def test_the_last_and_the_best_checkpoint_compete_and_are_called_raw(swa, tmp_path, capsys):
    spoil = At('after_train_iter', lambda runner: runner.model.head.bias.data.add_(9), 12)
    swa.train(spoil, hook=None, epochs=3)
    before = as_json(capsys, 'report', swa.folder)['deploy']
    command = ('search', saved(swa.config(), tmp_path / 'cfg.py'), swa.folder, '--budget', 2)
    output = printed(capsys, *command)
    found = as_json(capsys, *command)
    assert [each['name'] for each in found['candidates']] == ['epoch_3.pth', 'epoch_2.pth']
    assert found['deploy'] == before and 'mean of 1' not in output


def test_where_all_candidates_tie_a_checkpoint_wins_and_no_averaged_name_holds_it(swa, capsys):
    swa.train(hook=None, val_evaluator__script=[0.5] * 6)
    config = saved(swa.config(val_evaluator__script=[0.5] * 99), swa.folder.parent / 'cfg.py')
    output = printed(capsys, 'search', config, swa.folder)
    assert output.splitlines()[-1] == (
        f'Use {swa.checkpoint(6)}: toy/mAP 0.5000 (raw, epoch 6). The best average, '
        'swa_search_best.pth, has 0.5000.'
    )
    assert averaged(swa.folder / 'swa_search_best.pth')['meta']['mmavg']['n_averaged'] > 1


def test_a_run_with_an_average_and_one_checkpoint_is_told_what_it_has(swa, capsys):
    swa.train(default_hooks__checkpoint__max_keep_ckpts=1)
    config = saved(swa.config(), swa.folder.parent / 'cfg.py')
    error = error_of(capsys, 'search', config, swa.folder)
    assert 'This run kept an average' in error and 'max_keep_ckpts' in error
