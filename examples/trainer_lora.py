"""A LoRA fine-tune of distilgpt2 on Python's own help texts: trainer_lora.py WORK_DIR.

It needs peft. Started again, it goes on from its checkpoint.
"""

from __future__ import annotations

import sys
from pathlib import Path
from pydoc_data.topics import topics

from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

from mmavg.huggingface import auto_average

BASE, LENGTH = 'distilbert/distilgpt2', 48
work_dir = Path(sys.argv[1])
set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(BASE)


def passages(*names: str) -> list[dict[str, list[int]]]:
    text = ' '.join(word for name in names for word in topics[name].split())
    tokens = tokenizer(text, verbose=False)['input_ids']
    parts = (tokens[end - LENGTH : end] for end in range(LENGTH, len(tokens), LENGTH))
    return [dict(input_ids=part, labels=part) for part in parts]


train, val = passages('types', 'calls', 'execmodel'), passages('assignment')[:16]
lora = LoraConfig(task_type='CAUSAL_LM', r=8, target_modules=['c_attn'], fan_in_fan_out=True)
settings = TrainingArguments(
    str(work_dir),
    max_steps=80,
    per_device_train_batch_size=2,
    learning_rate=5e-3,
    warmup_steps=5,
    eval_strategy='steps',
    eval_steps=20,
    save_steps=20,
    save_total_limit=1,
    report_to='none',
)
model = get_peft_model(AutoModelForCausalLM.from_pretrained(BASE), lora)
trainer = Trainer(model, settings, train_dataset=train, eval_dataset=val)

averaging = auto_average(trainer, hold_lr=True)
trainer.train(resume_from_checkpoint=any(work_dir.glob('checkpoint-*')))

best = averaging.best
assert best is not None
opened = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(BASE), best.path)
loss = Trainer(opened, settings, eval_dataset=val).evaluate()['eval_loss']
print(f'{best.path} was logged with {best.score:.4f}, and gives {loss:.4f}.')
