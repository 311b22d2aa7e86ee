import argparse
import os
import pickle
import tarfile
from datetime import datetime
from fractions import Fraction
from functools import partial
from pathlib import Path

import pytest
import torch
from mmengine.logging import HistoryBuffer
from mmengine.optim import OptimWrapper
from mmengine.registry import OPTIMIZERS, PARAM_SCHEDULERS
from support.commands import error_of, mmavg, saved
from support.runs import interrupt, load

from mmavg.checkpoint.reading import read_checkpoint
from mmavg.compat import allow_mmengine_checkpoints


class Calls:
    def __init__(self, function, *arguments):
        self.call = (function, arguments)

    def __reduce__(self):
        return self.call


def add_to_meta(path, **objects):
    checkpoint = load(path)
    checkpoint['meta'].update(objects)
    torch.save(checkpoint, path)


@pytest.mark.parametrize('command', ['train', 'test', 'average', 'search'])
def test_other_objects_need_the_flag_in_every_command(swa, tmp_path, capsys, command):
    swa.train(epochs=2)
    marker = tmp_path / 'ran'
    add_to_meta(
        swa.checkpoint(2), a=argparse.Namespace(), b=Calls(os.makedirs, str(marker), 511, 1)
    )
    config = saved(swa.config(), tmp_path / 'config.py')
    arguments = {
        'train': [config, '--resume'],
        'test': [config, swa.checkpoint(2)],
        'average': [swa.folder, '--last', 2, '-o', tmp_path / 'out.pth'],
        'search': [config, swa.folder],
    }[command]
    line = error_of(capsys, command, *arguments)
    assert all(word in line for word in ('argparse.Namespace', 'makedirs', '--trust-checkpoints'))
    assert not marker.exists()
    mmavg(command, *arguments, '--trust-checkpoints')
    assert marker.exists()


@pytest.mark.parametrize('zipped', [True, False])
@pytest.mark.parametrize(
    'value, name',
    [(Fraction(1, 2), 'Fraction'), (Calls(getattr, HistoryBuffer, '__init__'), '__init__')],
)
def test_getattr_and_old_files_open_no_back_door(tmp_path, zipped, value, name):
    torch.save({'meta': value}, tmp_path / 'file.pth', _use_new_zipfile_serialization=zipped)
    with pytest.raises(ValueError, match=f'{name}.*--trust-checkpoints'):
        load(tmp_path / 'file.pth')


SCHEDULER_ARGUMENTS = dict(
    CosineRestart=dict(periods=[2, 2], restart_weights=[1, 1], eta_min=0),
    Exponential=dict(gamma=0.9),
    MultiStep=dict(milestones=[1]),
    OneCycle=dict(eta_max=0.1),
    Step=dict(step_size=1),
)


def test_the_state_of_every_scheduler_and_optimizer_opens(tmp_path):
    weight, states = torch.nn.Parameter(torch.ones(2, 2)), {}
    for name, kind in PARAM_SCHEDULERS.module_dict.items():
        if name.endswith('LR'):
            optimizer = OptimWrapper(torch.optim.SGD([weight], lr=0.1))
            states[name] = kind(
                optimizer, end=4, **SCHEDULER_ARGUMENTS.get(name[:-2], {})
            ).state_dict()
    for name in ('SGD', 'AdamW', 'Adamax', 'ASGD', 'NAdam', 'RMSprop', 'Rprop', 'LBFGS'):
        optimizer = OPTIMIZERS.get(name)([weight], lr=0.1)
        optimizer.step(lambda: [loss := weight.square().sum(), loss.backward()][0])
        states[name] = optimizer.state_dict()
    meta = {'root': Path('data'), 'when': datetime(2020, 1, 1), 'span': range(3), 'ids': {1}}
    torch.save({'states': states, 'meta': meta}, tmp_path / 'file.pth')
    loaded = load(tmp_path / 'file.pth')
    assert loaded['meta'] == meta and list(loaded['states']) == list(states)
    assert loaded['states']['OneCycleLR']['anneal_func'](1, 0, 0.5) == pytest.approx(0.5)


def test_a_one_cycle_run_resumes(swa):
    settings = dict(param_scheduler=dict(type='OneCycleLR', eta_max=0.2, by_epoch=False))
    interrupt(swa, 'after_train_iter', 14, **settings)
    assert min(swa.train(resume=True, **settings).recorder.states) == 13


NEEDS_SAFE_GLOBALS = pytest.mark.skipif(torch.__version__ < '2.6', reason='torch has no such list')


@NEEDS_SAFE_GLOBALS
@pytest.mark.parametrize('zipped', [True, False])
def test_a_whole_file_in_a_newer_protocol_is_not_called_truncated(tmp_path, zipped):
    path = tmp_path / 'file.pth'
    torch.save({'w': torch.ones(1)}, path, pickle_protocol=4, _use_new_zipfile_serialization=zipped)
    with pytest.raises(ValueError, match='pickle protocol 4.*--trust-checkpoints'):
        load(path)
    assert read_checkpoint(path, trust=True)['w'] == 1


@NEEDS_SAFE_GLOBALS
def test_the_legacy_tar_format_is_named(tmp_path):
    with tarfile.open(tmp_path / 'file.pth', 'w') as archive:
        archive.addfile(tarfile.TarInfo('storages'))
    with pytest.raises(ValueError, match='legacy tar format.*--trust-checkpoints'):
        load(tmp_path / 'file.pth')


@NEEDS_SAFE_GLOBALS
def test_another_package_s_getattr_opens_no_back_door(tmp_path):
    torch.save({'meta': Calls(getattr, HistoryBuffer, '__init__')}, tmp_path / 'file.pth')
    # Torch keeps them in a set, so several make it all but certain that one would come last.
    impostors = [(partial(getattr), 'builtins.getattr') for _ in range(50)]
    with torch.serialization.safe_globals([getattr, *impostors]):
        with pytest.raises(ValueError, match='__init__'):
            load(tmp_path / 'file.pth')
        assert getattr in torch.serialization.get_safe_globals()


@NEEDS_SAFE_GLOBALS
def test_training_and_resuming_leave_torch_s_allow_list_alone(swa):
    before = set(torch.serialization.get_safe_globals())
    swa.train(epochs=1)
    swa.train(epochs=2, resume=True)
    assert set(torch.serialization.get_safe_globals()) == before
    with pytest.raises(pickle.UnpicklingError):
        torch.load(swa.checkpoint(2))
    try:
        allow_mmengine_checkpoints()
        assert torch.load(swa.checkpoint(2))['meta']['epoch'] == 2
    finally:
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals(list(before))
