"""`applied()` and `load_average()` in Lightning and in the Trainer."""

import pytest
from support import reference
from support.plain import batches, loss_of, snapshot
from support.reference import assert_close, assert_same

from mmavg import InputError, Uniform


def lightning(folder, has_validation, after_step):
    """Return the callback, the net, and a function that trains."""
    pl = pytest.importorskip('lightning.pytorch')
    from support.on_lightning import Module, trainer_in

    from mmavg.lightning import AutoAverage

    class Calling(pl.Callback):
        def on_train_batch_end(self, *_):
            after_step()

    pl.seed_everything(0)
    averaging, module = AutoAverage(method=Uniform()), Module(0.3)
    loaders = [batches('train', shuffle=True), batches('val') if has_validation else None]
    trainer = trainer_in(folder, Calling(), averaging)
    return averaging, module.net, lambda: trainer.fit(module, *loaders)


def transformers(folder, has_validation, after_step):
    library = pytest.importorskip('transformers')
    from support.on_transformers import Config, Model, trainer_in

    from mmavg.huggingface import auto_average

    class Calling(library.TrainerCallback):
        def on_step_end(self, *_, **__):
            after_step()

    objects = dict(callbacks=[Calling()], **({} if has_validation else dict(eval_dataset=None)))
    strategy = 'epoch' if has_validation else 'no'
    trainer = trainer_in(folder, Model(Config(), 0.3), objects, eval_strategy=strategy)
    return auto_average(trainer, method=Uniform()), trainer.model.net, trainer.train


@pytest.mark.parametrize('make', [lightning, transformers])
def test_without_validation_the_average_is_in_hand_during_and_after_the_training(tmp_path, make):
    def look():
        states.append(snapshot(net))
        with pytest.raises(ZeroDivisionError), averaging.applied():
            assert_close(snapshot(net), reference.combine(states, reference.uniform(len(states))))
            net(**next(iter(batches('val', shuffle=True))))
            raise ZeroDivisionError

    _, plain, train = make(tmp_path / 'plain', False, dict)
    train()
    states, (averaging, net, train) = [], make(tmp_path / 'run', False, look)
    with pytest.raises(InputError, match='no average yet|Train first'):
        averaging.load_average()
    train()
    mean = reference.combine(states, reference.uniform(16))
    with averaging.applied():
        assert_close(snapshot(net), mean)
    assert_same(snapshot(net), snapshot(plain))
    averaging.load_average()
    assert_close(snapshot(net), mean)


@pytest.mark.parametrize('make', [lightning, transformers])
def test_after_a_scored_training_it_is_the_best_average(tmp_path, make):
    from mmavg import report

    averaging, net, train = make(tmp_path, True, dict)
    train()
    averaging.load_average()
    scores = [row['score'] for row in report(tmp_path).validations if row['weights'] == 'swa_']
    assert loss_of(net) == pytest.approx(min(scores))
