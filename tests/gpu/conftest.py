"""The cases of `make test-gpu`. Without a GPU, each is rehearsed on the CPU or a pretended one."""

import gc
from contextlib import ExitStack
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
from support.pretended_gpu import pretended_gpu


@pytest.fixture
def device():
    """Where a trainer puts the model by itself."""
    return 'cuda' if torch.cuda.is_available() else 'cpu'


@pytest.fixture
def card():
    """cuda:0, which may be pretended. A model on it must train without a backward pass."""
    with ExitStack() as stack:
        if not torch.cuda.is_available():
            stack.enter_context(pretended_gpu())
            if find_spec('mmengine'):
                stack.enter_context(
                    mock.patch('mmengine.runner.runner.get_device', lambda: 'cuda:0')
                )
        gc.collect()
        yield torch.device('cuda:0')
