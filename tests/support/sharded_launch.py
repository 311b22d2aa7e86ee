"""All sharded runs of the tests. Rank 0 saves each one's outcome beside its folder."""

import os
import sys
from contextlib import suppress
from datetime import timedelta
from itertools import count
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import mmavg
from mmavg.utils.sharding import has_shards, local, whole_state_dict
from support import reference, sharded
from support.plain import STEPS, Killed, Net, loss_of, rank, sgd
from support.reference import assert_close

METHODS = {
    'automatic': {},
    'SWA': dict(method=mmavg.Uniform(), begin=2),
    'LAWA': dict(method=mmavg.Window(6)),
    'EMA': dict(method=mmavg.Exponential(decay=0.7)),
}


def methods_of(trainer, sharding):
    """How a state is gathered depends on the method and the sharding, and not on the trainer."""
    return list(METHODS) if trainer == 'loop' and sharding != 'ZeRO 1' else ['automatic']


def run(root, trainer, sharding, name, **settings):
    folder = sharded.folder_of(root, trainer, sharding, name)
    outcome = getattr(sharded, trainer)(folder, sharding, **settings)
    if rank() == 0:
        torch.save(outcome, f'{folder}.outcome')
    dist.barrier()


def killed_and_resumed(*case, **settings):
    steps = count(1)

    def kill(net):
        if torch.is_grad_enabled() and next(steps) == STEPS + 2:
            raise Killed

    Net.watch = kill
    with suppress(Killed):
        run(*case, **settings)
    Net.watch = None
    assert next(steps) == STEPS + 3
    run(*case, **settings)


def an_averaged_model(root, sharding):
    """It is made before the model is sharded, and goes through both kinds of checkpoint."""

    def made():
        average = mmavg.AveragedModel(net := Net(), method=mmavg.Window(3))
        if sharding == 'FSDP2':
            return average, sharded.shard(net), sgd(net)
        engine = deepspeed.initialize(
            model=net, optimizer=sgd(net), config=sharded.zero_config(sharding)
        )[0]
        return average, engine, engine

    import deepspeed

    (average, model, optimizer), states = made(), []
    for batch in list(sharded.own_batches())[:2]:
        loss = model(**batch).mean()
        loss.backward() if sharding == 'FSDP2' else model.backward(loss)
        optimizer.step()
        with torch.profiler.profile() as profiler:
            average.update_parameters(model)
        assert not [each.name for each in profiler.events() if 'c10d' in each.name]
        states.append(whole_state_dict(model))
    torch.save(average.state_dict(), path := root / f'{sharding} {rank()}.pt')
    (saved := made()[0]).load_state_dict(torch.load(path, weights_only=False))
    copies = [average, saved]
    if sharding == 'FSDP2':
        dcp.save({'average': average}, checkpoint_id=root / 'average')
        copies.append(made()[0])
        dcp.load({'average': copies[-1]}, checkpoint_id=root / 'average')
    raw = loss_of(model)
    for each in copies:
        assert len(each.method.snapshots) == 2
        with each.applied_to(model):
            score, whole = loss_of(model), whole_state_dict(model)
        if rank() == 0:
            assert_close(whole, reference.combine(states, [0.5, 0.5]))
            (net := Net()).load_state_dict(whole)
            assert abs(score - loss_of(net)) < 1e-6 < abs(score - raw)
    assert loss_of(model) == raw


def a_loop_without_evaluate(root):
    """The average is applied to the shards, and a `save` that would see only those is refused."""
    net, states = sharded.shard(Net()), []
    with pytest.raises(mmavg.InputError, match='only a part of a sharded model'):
        mmavg.Averager(net, work_dir=root / 'unscored', save=print)
    averager = mmavg.Averager(net, work_dir=root / 'unscored', method=mmavg.Uniform())
    for batch in sharded.own_batches():
        net(**batch).mean().backward()
        sgd(net).step()
        averager.step()
        states.append(whole_state_dict(net))
    raw = loss_of(net)
    with averager.applied():
        score = loss_of(net)
    assert loss_of(net) == raw != score
    saved = torch.load(averager.finish().path)['state_dict']
    (whole := Net()).load_state_dict(saved)
    assert abs(loss_of(whole) - score) < 1e-6
    if rank() == 0:
        assert_close(saved, reference.combine(states, reference.uniform(STEPS)))


def an_adapter(root, sharding):
    """Of a frozen base with a tied head, in bfloat16."""
    import peft

    from mmavg.huggingface import auto_average
    from support.on_transformers import trainer_in
    from support.tiny_transformers import gpt2, rows_for

    sharded.reset_accelerate()
    lora = peft.LoraConfig(r=3, target_modules=['c_attn'], fan_in_fan_out=True)
    rows, zero = rows_for(gpt2()), dict(sharded.zero_config('ZeRO 3'), bf16=dict(enabled=True))
    how = dict(fsdp=True, use_cpu=False) if sharding == 'FSDP2' else dict(deepspeed=zero, bf16=True)
    data = dict(train_dataset=rows[:32], eval_dataset=rows[32:])
    own = dict(
        label_names=['labels'], learning_rate=3, num_train_epochs=2, save_strategy='no', **how
    )
    trainer = trainer_in(root / f'LoRA {sharding}', peft.get_peft_model(gpt2(), lora), data, **own)
    averaging = auto_average(trainer, method=mmavg.Uniform())
    trainer.train()
    for parameter in (each for each in trainer.model.parameters() if each.requires_grad):
        local(parameter).detach().zero_()
    averaging.load_best()
    assert trainer.evaluate()['eval_loss'] == averaging.best.score
    assert has_shards(trainer.model) and not mmavg.report(trainer.args.output_dir).problems
    assert {each.name for each in Path(averaging.best.path).glob('*.safetensors')} == {
        'adapter_model.safetensors'
    }


def on_two_ranks(root, wanted):
    import deepspeed

    deepspeed.ops.__compatible_ops__['deepspeed_shm_comm'] = False  # It would compile C++.
    deepspeed.init_distributed('gloo')
    for sharding in ('FSDP2', 'ZeRO 3'):
        an_averaged_model(root, sharding)
    a_loop_without_evaluate(root)
    cases = [case for case in sharded.CASES if wanted in ' '.join(case)]
    for trainer in {trainer: None for trainer, _ in cases if trainer != 'accelerate'}:
        for name in methods_of(trainer, None):
            run(root, trainer, None, name, **METHODS[name])
    for case in cases:
        run(root, *case, 'plain', averaged=False)
        for name in methods_of(*case):
            run(root, *case, name, **METHODS[name])
            killed_and_resumed(root, *case, f'{name} resumed', **METHODS[name])
    for sharding in ('FSDP2', 'ZeRO 3') if wanted in 'transformers' else ():
        an_adapter(root, sharding)


def on_other_ranks(root):
    """The averages that two ranks saved, as these hold them and save them again."""
    for name, settings in METHODS.items():
        folder, net = sharded.folder_of(root, 'loop', 'FSDP2', name), sharded.shard(Net())
        averager = sharded.averager_of(net, root / f'{name} on three', **settings)
        dcp.load({'model': net, 'averager': averager}, checkpoint_id=folder / 'epoch_2')
        loaded = averager.state_dict()
        scores = averager.validate()
        state = averager.state_dict()
        if rank() == 0:
            torch.save((loaded, state, scores), root / f'{name} on three.outcome')


if __name__ == '__main__':
    dist.init_process_group('gloo', timeout=timedelta(seconds=60))
    with sharded.without_batchnorm():
        if dist.get_world_size() == 2:
            on_two_ranks(Path(sys.argv[1]), ''.join(sys.argv[2:]))
        else:
            on_other_ranks(Path(sys.argv[1]))
    dist.barrier()
    # DTensor's caches keep the group for good, and its threads could abort Python's own exit.
    os._exit(0)
