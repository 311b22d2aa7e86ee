"""A plain loop, Lightning and the Trainer on a GPU, each stopped and resumed."""

import pytest
import torch
from support import reference
from support.plain import Net, batches, loss_of, sgd, snapshot
from support.reference import assert_close

import mmavg


def loop(folder, device, epochs, after_step):
    def on_the_device(batch):
        return {key: value.to(device) for key, value in batch.items()}

    def evaluate(model):
        return {'loss': model(**on_the_device(next(iter(batches('val'))))).mean().item()}

    net, path = Net().to(device), folder / 'resume.pt'
    averager = mmavg.Averager(net, evaluate, folder, method=mmavg.Uniform())
    if path.is_file():
        for owner, state in zip((net, averager), torch.load(path, weights_only=True)):
            owner.load_state_dict(state)
    for batch in [*batches('train')] * 2:
        net.zero_grad()
        net(**on_the_device(batch)).mean().backward()
        sgd(net).step()
        averager.step()
        after_step(net)
    torch.save((net.state_dict(), averager.state_dict()), path)
    averager.finish()
    return averager, net


def lightning(folder, device, epochs, after_step):
    pl = pytest.importorskip('lightning.pytorch')
    from support.on_lightning import Module, trainer_in

    from mmavg.lightning import AutoAverage

    class Calling(pl.Callback):
        def on_train_batch_end(self, *_):
            after_step(module.net)

    averaging, module = AutoAverage(method=mmavg.Uniform()), Module()
    callbacks = pl.callbacks.ModelCheckpoint(folder), Calling(), averaging
    trainer = trainer_in(folder, *callbacks, accelerator=device, devices=1, max_epochs=epochs)
    newest = max(folder.glob('epoch=*'), default=None)
    trainer.fit(module, batches('train'), batches('val'), ckpt_path=newest)
    return averaging, module.net


def transformers(folder, device, epochs, after_step):
    library = pytest.importorskip('transformers')
    from support.on_transformers import trainer_in

    from mmavg.huggingface import auto_average

    class Calling(library.TrainerCallback):
        def on_step_end(self, *_, **__):
            after_step(trainer.model.net)

    settings = dict(num_train_epochs=epochs, use_cpu=device == 'cpu')
    trainer = trainer_in(folder, None, dict(callbacks=[Calling()]), **settings)
    trainer.args._n_gpu = min(1, trainer.args.n_gpu)  # Or a second card would halve the steps.
    averaging = auto_average(trainer, method=mmavg.Uniform())
    trainer.train(resume_from_checkpoint=any(folder.glob('checkpoint-*')))
    return averaging, trainer.model.net


@pytest.mark.parametrize('train', [loop, lightning, transformers])
def test_a_loop_lightning_and_the_trainer_resume_and_load_their_best(tmp_path, device, train):
    def note(net):
        assert net.head.weight.device.type == device
        states.append(snapshot(net))

    states = []
    for epochs in (2, 4):
        averaging, net = train(tmp_path, device, epochs, note)
    found = mmavg.report(tmp_path)
    assert len(states) == 16 and not found.problems and found.deploy == averaging.best
    best = max(
        (row for row in found.validations if row['weights'] == 'swa_'), key=lambda r: -r['score']
    )
    averaging.load_average()
    expected = reference.combine(states[: best['step']], reference.uniform(best['step']))
    assert_close(snapshot(net), expected, 1e-5)
    averaging.load_best()
    assert loss_of(net.cpu()) == pytest.approx(found.deploy.score, rel=1e-4)
