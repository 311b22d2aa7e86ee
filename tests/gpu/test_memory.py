"""The most memory that averaging takes on a GPU, against the table in docs/speed.md."""

import re
from unittest import mock

import pytest
import torch
from support import ROOT
from support.sized import COPY, ballast, drift, peak_on_the_card

import mmavg

PAGE = (ROOT / 'docs/speed.md').read_text(encoding='utf-8')
SCRATCH = 0.2  # Two blocks in transit, and the small tensors.


@pytest.fixture(autouse=True)
def as_for_a_large_model(card, monkeypatch):
    monkeypatch.setattr('mmavg.averaging.store._BLOCK_ELEMENTS', COPY // 4 // 16)
    torch.manual_seed(0)
    # A real card makes cuBLAS's workspace at its first product, and keeps it.
    torch.nn.Linear(4, 4).to(card)(torch.ones(4, 4, device=card))


@pytest.fixture(params=['with room', 'without'])
def check(request, record_property):
    """Give the card room or none, and hold a peak to the documented one."""

    def hold_to(row, peak):
        cells = re.search(rf'^\| {re.escape(row)} \| (\d) \| (\d) \|$', PAGE, re.M)
        documented = int(cells[1 if request.param == 'with room' else 2])
        record_property(f'{row}, {request.param}:', f'{peak:.2f}')
        assert documented - SCRATCH <= peak <= documented + SCRATCH

    total = 100 * COPY if request.param == 'with room' else 3 * COPY
    with mock.patch('mmavg.training.room._memory_of', lambda _: (total, total)):
        yield hold_to


def trained_by_a_hook(folder, kind, **settings):
    """The peak from the start of a training or a resume to its end."""
    pytest.importorskip('mmengine')
    from support.runs import Case
    from support.toy import Toy

    class Large(Toy):
        def __init__(self):
            super().__init__(tied=False)
            self.ballast = ballast()

        def train_step(self, data, optim_wrapper):
            drift(self)
            return {'loss': torch.zeros(())}

    runner = Case(kind, 'epoch', folder).runner(model=Large(), **settings)
    with peak_on_the_card() as peak:
        runner.train()
    assert not mmavg.report(folder).problems
    return peak()


@pytest.mark.parametrize('kind', ['swa', 'lawa', 'ema', 'auto'])
def test_the_peak_memory_of_a_hook_and_of_its_resume(tmp_path, check, kind):
    row = '`--average`, `Averager`' if kind == 'auto' else 'SWA, LAWA, EMA'
    check(row, trained_by_a_hook(tmp_path, kind, epochs=3))
    check(row, trained_by_a_hook(tmp_path, kind, epochs=4, resume=True))


def loop(model, folder, epochs, state=None):
    averager = mmavg.Averager(model, evaluate, folder)
    if state:
        averager.load_state_dict(state)
    for epoch in epochs:
        for _ in range(2):
            drift(model)
            averager.step()
        averager.validate()
        weights = {k: v.cpu() for k, v in model.named_parameters() if v.requires_grad}
        torch.save(
            {'model': weights, 'averager': averager.state_dict()}, folder / f'epoch_{epoch}.pt'
        )
    averager.finish()
    averager.load_best()


def evaluate(model):
    return {'loss': next(each for each in model.parameters() if each.requires_grad)[0, 0].item()}


def test_the_peak_memory_of_a_loop_and_of_the_commands(tmp_path, card, check):
    model = ballast().to(card)
    with peak_on_the_card() as peak:
        loop(model, tmp_path, (1, 2))
    check('`--average`, `Averager`', peak())
    with peak_on_the_card() as peak:
        loop(model, tmp_path, (3,), torch.load(tmp_path / 'epoch_2.pt')['averager'])
    check('`--average`, `Averager`', peak())
    scorer = mmavg.Scorer(model, evaluate)
    with peak_on_the_card() as peak:
        mmavg.search(scorer, tmp_path, budget=4)
        mmavg.compare(scorer, tmp_path / 'epoch_1.pt', tmp_path)
    check('`search`, `compare`', peak())


@pytest.mark.parametrize('form', ['parameters', 'buffers'])
def test_a_frozen_base_that_fills_the_card_costs_nothing(tmp_path, card, form):
    base = ballast().requires_grad_(False)
    if form == 'buffers':
        for layer in base:
            packed = layer._parameters.pop('weight').detach().view(torch.int32)
            layer.register_buffer('packed', packed)
            layer.register_buffer('scales', torch.ones(128, 32))
    model = torch.nn.ModuleDict(dict(base=base, adapter=torch.nn.Linear(32, 32))).to(card)
    full = mock.patch('mmavg.training.room._memory_of', lambda _: (COPY // 2, 3 * COPY // 2))
    with full, peak_on_the_card() as peak:
        averager = mmavg.Averager(model, work_dir=tmp_path / 'placed')
        assert averager.open().tracks[0].why_on_the_host is None
        averager.close()
        loop(model, tmp_path, (1, 2))
        scorer = mmavg.Scorer(model, evaluate)
        mmavg.search(scorer, tmp_path, budget=4)
        mmavg.compare(scorer, tmp_path / 'epoch_1.pt', tmp_path / 'swa_best.pth')
    assert peak() < 0.1 and (tmp_path / 'epoch_2.pt').stat().st_size < COPY / 10
