"""A training process that is killed at its n-th iteration or write."""

import itertools
import os
import signal
from pathlib import Path
from unittest import mock

import torch
from mmengine.fileio import LocalBackend

from support.toy import At


def train_until_killed(case, kind_of_event, count):
    torch.set_num_threads(1)
    counter = itertools.count(1)
    fsync, replace, put = os.fsync, os.replace, LocalBackend.put

    def event(kind, damage=None):
        if kind == kind_of_event and next(counter) == count:
            if damage:
                damage()
            os.kill(os.getpid(), signal.SIGKILL)

    def during_our_write(descriptor):
        event('our write', lambda: os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2))
        fsync(descriptor)

    def after_our_write(source, target):
        replace(source, target)
        event('our rename')

    def during_a_checkpoint(self, content, path):
        event('checkpoint', lambda: Path(path).write_bytes(content[: len(content) // 2]))
        put(self, content, path)

    os.fsync, os.replace, LocalBackend.put = during_our_write, after_our_write, during_a_checkpoint
    with mock.patch('mmengine.runner.runner.collect_env', dict):
        case.train(At('after_train_iter', lambda _: event('iteration')), resume=True)
