"""Random set-ups of the Hugging Face Trainer, each with and without mmavg."""

import re

import pytest
import torch
from support.differential import AVERAGING, Seen, drawn, every_setup, is_ours, sometimes
from support.plain import snapshot

from mmavg import report

transformers = pytest.importorskip('transformers')
peft = pytest.importorskip('peft')
from safetensors.torch import load_file  # noqa: E402
from support import tiny_transformers as tiny  # noqa: E402
from support.on_transformers import trainer_in  # noqa: E402

from mmavg.huggingface import auto_average  # noqa: E402

_PROMPT = dict(task_type='CAUSAL_LM', num_virtual_tokens=2)
_LINEAR = dict(target_modules=['c_attn'], fan_in_fan_out=True)
ADAPTERS = {
    'LoRA': lambda: peft.LoraConfig(r=2, lora_dropout=0.1, **_LINEAR),
    'named DoRA': lambda: peft.LoraConfig(r=2, use_dora=True, modules_to_save=['ln_f'], **_LINEAR),
    'IA3': lambda: peft.IA3Config(feedforward_modules=[], **_LINEAR),
    'prompt': lambda: peft.PromptTuningConfig(**_PROMPT),
    'P-tuning': lambda: peft.PromptEncoderConfig(encoder_hidden_size=4, **_PROMPT),
    'prefix': lambda: peft.PrefixTuningConfig(prefix_projection=True, **_PROMPT),
}
BY_STEPS = dict(eval_strategy='steps', save_strategy='steps')
CHOICES = dict(
    model=['gpt2', 'bert', 'bert', 'vit', 'resnet', 'resnet', *ADAPTERS],
    bf16=sometimes(5),
    accumulation=[1, 1, 2, 3],
    length=[{}, {}, dict(max_steps=7)],
    timing=[
        {},
        dict(eval_on_start=True),
        dict(BY_STEPS, eval_steps=2, save_steps=2),
        dict(BY_STEPS, eval_steps=3, save_steps=3, eval_delay=4),
    ],
    kept=[None, 1, 2],
    optimizing=[
        {},
        dict(optim='adamw_torch', lr_scheduler_type='cosine', warmup_steps=2, max_grad_norm=1),
        dict(lr_scheduler_type='reduce_lr_on_plateau', lr_scheduler_kwargs=dict(patience=0)),
        dict(optim='schedule_free_adamw'),
    ],
    other=[{}, {}, dict(gradient_checkpointing=True), dict(include_num_input_tokens_seen=True)],
    neftune=[None, None, None, 5],
    workers=[0] * 6 + [1, 'persistent'],
    sets=[1, 1, 2],
    collator_seed=[None, 3],
    stops_early=sometimes(4),
    clips=sometimes(4),
    resumes=sometimes(),
    loads_best=[True, False],
    averaging=AVERAGING,
)
TIMING = re.compile(r'.*(runtime|per_second|preparation_time)')


def model_of(setup, folder=None):
    """A new one, or the one in a folder, opened as its users would."""
    if setup.model not in ADAPTERS:
        model = getattr(tiny, setup.model)()
        return type(model).from_pretrained(folder) if folder else model
    name = 'task' if 'named' in setup.model else 'default'
    if folder:
        return peft.PeftModel.from_pretrained(tiny.gpt2(), folder + '/task' * (name == 'task'))
    return peft.get_peft_model(tiny.gpt2(), ADAPTERS[setup.model](), name)


class Recorder(transformers.TrainerCallback):
    def __init__(self, seen):
        def hook(name):
            def record(args, state, control, model, logs=None, **_):
                if not any(map(is_ours, logs or ())):
                    flags = vars(control).copy()
                    seen.events.append(
                        (name, state.global_step, model.training, flags, seen.children())
                    )

            return record

        for name in (each for each in dir(self) if each.startswith('on_') and 'init' not in each):
            setattr(self, name, hook(name))


class Clipping(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        next(each for each in model.parameters() if each.requires_grad).data.clamp_(-0.02, 0.02)


def trainer_of(setup, model, folder, **settings):
    def write_predictions(found):
        (folder / 'predictions').write_text(repr(found.predictions.tolist()))
        return {'size': abs(found.predictions).mean()}

    rows = tiny.rows_for(model)
    objects = dict(
        train_dataset=rows[:32],
        eval_dataset=dict(val=rows[32:40], other=rows[40:]) if setup.sets > 1 else rows[32:40],
        compute_metrics=write_predictions,
        preprocess_logits_for_metrics=lambda x, _: (x[0] if isinstance(x, tuple) else x).sum(-1),
    )
    if setup.model == 'bert':
        masks = dict(mlm_probability=0.6, seed=setup.collator_seed)
        objects['data_collator'] = transformers.DataCollatorForLanguageModeling(
            tiny.tokenizer(), **masks
        )
    return trainer_in(
        folder,
        model,
        objects,
        label_names=['labels'],
        learning_rate=0.1,
        bf16=setup.bf16,
        gradient_accumulation_steps=setup.accumulation,
        save_total_limit=setup.kept,
        logging_steps=1,
        neftune_noise_alpha=setup.neftune if setup.model in ('gpt2', 'bert', 'LoRA') else None,
        dataloader_num_workers=int(bool(setup.workers)),
        dataloader_persistent_workers=setup.workers == 'persistent',
        metric_for_best_model=key_of(setup),
        load_best_model_at_end=setup.loads_best,
        **{**setup.timing, **setup.optimizing, **setup.other, **setup.length, **settings},
    )


def key_of(setup):
    return 'eval_val_loss' if setup.sets > 1 else 'eval_loss'


def train(setup, folder, seen, draws, averaged, **settings):
    seen.begin()
    trainer = trainer_of(setup, model_of(setup), folder, **settings)
    stopping = [transformers.EarlyStoppingCallback(2)] * setup.stops_early
    for callback in (*stopping, *[Clipping()] * setup.clips, Recorder(seen)):
        trainer.add_callback(callback)
    evaluate = trainer.evaluate

    def note_draws_and_evaluate(*arguments, **keywords):
        own = getattr(trainer.data_collator, 'generator', None)
        states = torch.get_rng_state(), own and own.get_state()
        draws.setdefault(trainer.state.global_step, states)
        return evaluate(*arguments, **keywords)

    trainer.evaluate = note_draws_and_evaluate
    averaging = [auto_average(trainer, **setup.averaging)] if averaged else []
    output = trainer.train(resume_from_checkpoint=any(folder.glob('checkpoint-*')))
    seen.note_random_streams()
    seen.returned.append((output.global_step, without_times(output.metrics), seen.children()))
    seen.logs += [without_times(r) for r in trainer.state.log_history if not any(map(is_ours, r))]
    seen.returned.append(without_times(trainer.state.log_history[-1]))
    if not setup.loads_best:
        seen.weights[output.global_step] = snapshot(trainer.model)
        seen.returned.append((trainer.state.best_metric, trainer.state.best_global_step))
    return trainer, *averaging


def without_times(row):
    return {key: value for key, value in row.items() if not TIMING.fullmatch(key)}


def run(setup, folder, averaged):
    seen, draws = Seen(), {}
    if setup.resumes:
        train(setup, folder, seen, draws, averaged, num_train_epochs=2, max_steps=-1)
    trainer, *averaging = train(setup, folder, seen, draws, averaged)
    for path in folder.rglob('*'):
        if not is_ours(name := str(path.relative_to(folder))):
            seen.files[name] = None
            if path.suffix == '.safetensors':
                seen.weights[name] = load_file(path)
    # Where the run ends on weights that no evaluation saw, mmavg scores them, and they are written.
    evaluated = {event[1] for event in seen.events if event[0] == 'on_evaluate'}
    if trainer.state.global_step in evaluated and setup.workers != 'persistent':
        seen.files['predictions'] = (folder / 'predictions').read_text()
    else:
        seen.files.pop('predictions', None)
    return seen, draws, trainer, *averaging


def score_of(setup, model, folder, draws):
    folder.mkdir(exist_ok=True)
    checker = trainer_of(setup, model, folder)
    if draws[1] is not None:
        checker.data_collator([dict(input_ids=[4])])  # It makes its generator at its first call.
        checker.data_collator.generator.set_state(draws[1])
    torch.set_rng_state(draws[0])
    return checker.evaluate()[key_of(setup)]


@every_setup
def test_averaging_only_watches_and_the_best_folder_earns_its_score(tmp_path, seed):
    setup = drawn(seed, CHOICES)
    if 'schedule_free' in setup.optimizing.get('optim', ''):
        pytest.importorskip('schedulefree')
    # What the Trainer cannot do without mmavg either.
    if setup.model in ('prefix', 'resnet'):
        setup.other = {}
    if setup.model == 'prefix':
        setup.resumes = setup.loads_best = False
    if setup.model == 'bert' and setup.workers == 'persistent':
        setup.workers = 1  # No later process can repeat their masks.

    plain = run(setup, tmp_path / 'plain', averaged=False)[0]
    watched, draws, trainer, averaging = run(setup, tmp_path / 'run', averaged=True)
    watched.assert_equals(plain)
    found, best = report(tmp_path / 'run'), averaging.best
    assert (found.problems, found.deploy) == ([], best)
    models = [model_of(setup, best.path), trainer.model][: 1 + setup.loads_best]
    for model in models:
        score = score_of(setup, model, tmp_path / 'check', draws[best.step])
        assert score == pytest.approx(best.score, rel=1e-3 if setup.bf16 else 1e-5)
    scores = [row[key_of(setup)] for row in plain.logs if key_of(setup) in row and row['step']]
    assert best.score <= min(scores, default=best.score)
    assert not setup.loads_best or trainer.state.best_metric == best.score
