"""Each trainer under each kind of sharding, on the ranks of one launch.

The contract suite's model has no BatchNorm here, whose statistics would differ between the ranks.
Its last layer has one row, so one rank's shard of it is empty.
"""

import os
from copy import deepcopy
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import mmavg
from mmavg.utils.sharding import whole_state_dict
from support.hosts import Outcome, column
from support.plain import STEPS, Net, batches, loss_of, rank, sgd

CASES = [
    *(('loop', each) for each in ('FSDP2', 'ZeRO 1', 'ZeRO 2', 'ZeRO 3')),
    *(
        (trainer, each)
        for trainer in ('accelerate', 'transformers')
        for each in ('FSDP2', 'ZeRO 1', 'ZeRO 2', 'ZeRO 3')
    ),
    ('lightning', 'FSDP2'),
]


def without_batchnorm():
    return mock.patch('torch.nn.BatchNorm1d', torch.nn.LayerNorm)


def shard(net, mesh=None):
    mesh = mesh or init_device_mesh('cpu', (dist.get_world_size(),))
    for part in (net.stem, net):
        fully_shard(part, mesh=mesh)
    return net


def assert_sharded(net, sharding, engine=None):
    weight = net.head.weight
    if sharding == 'FSDP2':
        getattr(net, 'reshard', dict)()
        assert net.head.weight.to_local().numel() == (8 if rank() == 0 else 0)
    elif sharding:
        assert engine.zero_optimization_stage() == int(sharding[-1])
        assert sharding != 'ZeRO 3' or weight.ds_tensor.numel() == 8 // dist.get_world_size()


def zero_config(sharding):
    sizes = dict(reduce_bucket_size=1000, allgather_bucket_size=1000)
    if sharding == 'ZeRO 3':  # The smaller parameters stay gathered, and the larger do not.
        sizes.update(stage3_param_persistence_threshold=10, stage3_prefetch_bucket_size=0)
        sizes.update(stage3_gather_16bit_weights_on_model_save=True)
    return dict(
        train_micro_batch_size_per_gpu=4,
        gradient_accumulation_steps=1,
        gradient_clipping=0.0,
        zero_allow_untested_optimizer=True,
        zero_optimization=dict(stage=int(sharding[-1]), **sizes),
    )


def own_batches():
    for batch in batches('train'):
        yield {key: value[rank() :: dist.get_world_size()] for key, value in batch.items()}


def averager_of(model, folder, **settings):
    return mmavg.Averager(
        model, lambda m: {'loss': loss_of(m)}, folder, total_steps=3 * STEPS, **settings
    )


def run_loop(model, averager, step, save, done, averaged):
    logged = []
    for epoch in range(done, 3):
        model.train()
        for batch in own_batches():
            step(model(**batch).mean())
            averaged and averager.step()
        logged.append(averager.validate() if averaged else {'loss': loss_of(model)})
        save(epoch + 1)
    raw, best = deepcopy(whole_state_dict(model)), averager.finish() if averaged else None
    if averaged:
        averager.load_best()
        assert abs(loss_of(model) - best.score) < 1e-6
        step(0 * model(**next(own_batches())).mean())  # DeepSpeed writes its own copies back.
        assert abs(loss_of(model) - best.score) < 1e-6
    return Outcome(raw, column(logged, 'loss'), column(logged, 'swa_loss'), best)


def newest(folder):
    return max((int(each.name[6:]) for each in folder.glob('epoch_*')), default=0)


def loop(folder, sharding, averaged=True, **settings):
    net, done = Net(), newest(folder)
    if sharding and 'ZeRO' in sharding:
        import deepspeed

        model = deepspeed.initialize(model=net, optimizer=sgd(net), config=zero_config(sharding))[0]
        averager = averager_of(model, folder, **settings)
        if done:
            averager.load_state_dict(model.load_checkpoint(folder / f'epoch_{done}')[1]['averager'])

        def step(loss):
            model.backward(loss)
            model.step()

        def save(epoch):
            model.save_checkpoint(
                folder / f'epoch_{epoch}', client_state={'averager': averager.state_dict()}
            )

    else:
        model = shard(net) if sharding else torch.nn.parallel.DistributedDataParallel(net)
        optimizer, averager = sgd(net), averager_of(model, folder, **settings)
        if done:
            dcp.load({'model': net, 'averager': averager}, checkpoint_id=folder / f'epoch_{done}')

        def step(loss):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

        def save(epoch):
            getattr(net, 'reshard', dict)()
            dcp.save({'model': net, 'averager': averager}, checkpoint_id=folder / f'epoch_{epoch}')

    assert_sharded(net, sharding, model)
    return run_loop(model, averager, step, save, done, averaged)


def reset_accelerate():
    """Accelerate ignores FSDP on a CPU, unless it takes that for a GPU."""
    from accelerate import DistributedType
    from accelerate.state import AcceleratorState, GradientState, PartialState

    AcceleratorState._reset_state(True)
    GradientState._reset_state()
    for name in [each for each in os.environ if each.startswith(('ACCELERATE_', 'FSDP_'))]:
        del os.environ[name]
    PartialState._prepare_backend = lambda *_, **__: ('gloo', DistributedType.MULTI_GPU)
    PartialState.set_device = lambda self: setattr(self, 'device', torch.device('cpu'))


def accelerate(folder, sharding, averaged=True, **settings):
    from accelerate import Accelerator, DeepSpeedPlugin, FullyShardedDataParallelPlugin

    reset_accelerate()
    if sharding == 'FSDP2':
        plugin = dict(fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=2))
    else:
        plugin = dict(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=zero_config(sharding)))
    accelerator, net, done = Accelerator(**plugin), Net(), newest(folder)
    model, optimizer = accelerator.prepare(net, sgd(net))
    assert_sharded(net, sharding, model)
    accelerator.register_for_checkpointing(averager := averager_of(model, folder, **settings))
    if done:
        accelerator.load_state(str(folder / f'epoch_{done}'))

    def step(loss):
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()

    def save(epoch):
        getattr(net, 'reshard', dict)()
        accelerator.save_state(str(folder / f'epoch_{epoch}'))
        dist.barrier()

    return run_loop(model, averager, step, save, done, averaged)


def transformers(folder, sharding, averaged=True, **settings):
    from transformers import TrainerCallback

    from mmavg.huggingface import auto_average
    from support.on_transformers import trainer_in

    class Last(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == state.max_steps:
                assert_sharded(trainer.model.net, sharding, trainer.model_wrapped)
                raw.update(deepcopy(whole_state_dict(trainer.model.net)))

    reset_accelerate()
    how, raw = dict(use_cpu=sharding != 'FSDP2'), {}
    if sharding:
        how.update(
            dict(fsdp=True) if sharding == 'FSDP2' else dict(deepspeed=zero_config(sharding))
        )
    else:
        from accelerate import DistributedType, PartialState

        PartialState._prepare_backend = lambda *_, **__: ('gloo', DistributedType.MULTI_CPU)
    if sharding == 'FSDP2' and folder.name != 'automatic':  # Both kinds of checkpoint.
        how.update(fsdp_config=dict(state_dict_type='SHARDED_STATE_DICT'))
    own = dict(num_train_epochs=3, load_best_model_at_end=True, save_total_limit=None, **how)
    own.update(optim='adamw_torch', learning_rate=0.1)  # FSDP2 resumes none without a state.
    trainer = trainer_in(folder, None, dict(callbacks=[Last()]), **own)
    averaging = auto_average(trainer, **settings) if averaged else None
    trainer.train(resume_from_checkpoint=any(folder.glob('checkpoint-*')))
    scores = [column(trainer.state.log_history, key) for key in ('eval_loss', 'eval_swa_loss')]
    assert not averaged or abs(trainer.evaluate()['eval_loss'] - averaging.best.score) < 1e-6
    return Outcome(raw, *scores, averaging and averaging.best)


def lightning(folder, sharding, averaged=True, **settings):
    import lightning.pytorch as pl

    from mmavg.lightning import AutoAverage
    from support.on_lightning import Module, logged, trainer_in

    class Sharded(Module):
        def configure_model(self):
            if sharding:
                shard(self.net, self.device_mesh['data_parallel'])

        def on_train_end(self):
            assert_sharded(self.net, sharding)
            raw.update(whole_state_dict(self.net))

    sizes = dict(data_parallel_size=2, tensor_parallel_size=1)
    strategy = pl.strategies.ModelParallelStrategy(**sizes) if sharding else 'ddp'
    averaging, module, raw = AutoAverage(load_best_at_end=True, **settings), Sharded(), {}
    callbacks = pl.callbacks.ModelCheckpoint(folder, save_top_k=-1), *[averaging] * averaged
    trainer = trainer_in(folder, *callbacks, max_epochs=3, devices=2, strategy=strategy)
    last = max(folder.glob('epoch=*'), default=None)
    trainer.fit(module, batches('train', 4), batches('val', 4), ckpt_path=last)
    assert not averaged or abs(loss_of(module.net) - averaging.best.score) < 1e-6
    scores = [column(logged(trainer), key) for key in ('val_loss', 'swa_val_loss')]
    return Outcome(raw, *scores, averaging.best)


def folder_of(root, trainer, sharding, name):
    return Path(root, f'{trainer} {sharding}', name)
