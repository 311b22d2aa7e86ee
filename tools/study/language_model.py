"""A LoRA fine-tune of distilgpt2 in the Hugging Face Trainer, on Python's own help texts."""

from __future__ import annotations

import random
from pathlib import Path
from pydoc_data.topics import topics

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

from mmavg.huggingface import auto_average
from study.design import Run
from study.precision import HAS_BFLOAT16
from study.results import AUTOMATIC, Score, recorded_scores

BASE, LENGTH = 'distilbert/distilgpt2', 48
KEYS = 'eval_val_loss', 'eval_test_loss'
_TRAINING_PASSAGES, _PASSAGES_OF_A_SPLIT = 480, 48


def passages() -> list[dict[str, list[int]]]:
    """In one fixed, shuffled order. The topics repeat each other, so a paragraph counts once."""
    paragraphs = (' '.join(each.split()) for text in topics.values() for each in text.split('\n\n'))
    text = ' '.join(dict.fromkeys(paragraphs))
    tokens = AutoTokenizer.from_pretrained(BASE)(text, verbose=False)['input_ids']
    parts = [tokens[end - LENGTH : end] for end in range(LENGTH, len(tokens), LENGTH)]
    random.Random(0).shuffle(parts)
    return [dict(input_ids=part, labels=part) for part in parts]


def train(run: Run, data: Path, folder: Path) -> list[Score]:
    texts, size = passages(), _PASSAGES_OF_A_SPLIT
    set_seed(run.seed)
    lora = LoraConfig(task_type='CAUSAL_LM', target_modules='all-linear', fan_in_fan_out=True)
    settings = TrainingArguments(
        str(folder),
        num_train_epochs=run.epochs,
        per_device_train_batch_size=4,
        learning_rate=run.rate,
        warmup_steps=10,
        eval_strategy='steps' if run.is_averaged else 'no',
        eval_steps=0.2,
        save_strategy='no',
        metric_for_best_model=KEYS[0],
        seed=run.seed,
        bf16=HAS_BFLOAT16,
        use_cpu=True,
        report_to='none',
        disable_tqdm=True,
    )
    trainer = Trainer(
        get_peft_model(AutoModelForCausalLM.from_pretrained(BASE), lora),
        settings,
        train_dataset=texts[-_TRAINING_PASSAGES:],
        eval_dataset=dict(val=texts[:size], test=texts[size : 2 * size]),
    )
    if not run.is_averaged:
        steps, scores = trainer.train().global_step, trainer.evaluate()
        return [Score('raw', steps, '', *(round(scores[key], 5) for key in KEYS))]
    is_constant, own = run.schedule == 'constant', folder / 'averages'
    auto_average(trainer, work_dir=own, hold_lr=is_constant, prefix=AUTOMATIC)
    trainer.train()
    return recorded_scores(own, KEYS)
