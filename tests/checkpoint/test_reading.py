import argparse
import os
from fractions import Fraction

import pytest
import torch
from mmengine.logging import HistoryBuffer
from support.commands import error_of, mmavg, saved
from support.runs import load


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
