"""What averaging costs in Lightning and in the Hugging Face Trainer.

Lightning's peer works alike at every step, so it is timed over 500 and scaled up to 10,000.
"""

from __future__ import annotations

import logging
import time
from collections import defaultdict
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Any, Callable

import torch

from benchmarks.growth import Meter, in_a_new_process
from mmavg.utils.text import format_table

STEPS = 10_000
_PEER_STEPS = 500  # It does the same work at every step, so its time is scaled up.
_LANGUAGE_MODEL = 'distilbert/distilgpt2'


def _timing(callback: Any) -> dict[str, list[float]]:
    """The seconds that each of the callback's hooks for a training takes, as they are called."""
    seconds: dict[str, list[float]] = defaultdict(list)

    def timed(name: str, hook: Callable[..., object]) -> Callable[..., object]:
        def call(*arguments: object, **keywords: object) -> None:
            start = time.perf_counter()
            hook(*arguments, **keywords)
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            seconds[name].append(time.perf_counter() - start)

        return call

    for name in dir(callback):
        if name == 'setup' or name.startswith(('on_fit_', 'on_train_')):
            setattr(callback, name, timed(name, getattr(callback, name)))
    return seconds


def measure_lightning(device: str) -> str:
    """ResNet-50's tensors lie beside one that trains. The time is that inside the callback."""
    import lightning.pytorch as pl
    from torchvision.models import resnet50

    from mmavg.lightning import AutoAverage

    class Ballast(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.resnet, self.scale = resnet50(), torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch: object) -> torch.Tensor:
            return self.scale.square()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD([self.scale], lr=1e-6)

    logging.getLogger('mmavg.training').setLevel(logging.WARNING)
    totals = {}
    for callback, steps in (
        (pl.callbacks.EMAWeightAveraging(), _PEER_STEPS),
        (AutoAverage(), STEPS),
    ):
        seconds = _timing(callback)
        batches = seconds['on_train_batch_end']
        with TemporaryDirectory() as folder:
            trainer = pl.Trainer(
                default_root_dir=folder,
                accelerator=device,
                devices=1,
                max_epochs=1,
                callbacks=[callback],
                logger=False,
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
            )
            trainer.fit(Ballast(), range(steps))
        totals[type(callback).__name__] = (
            sum(map(sum, seconds.values())) if steps == STEPS else STEPS * mean(batches)
        )
    rows = [(name, f'{t:.1f}', f'{t / max(totals.values()):.2f}') for name, t in totals.items()]
    return format_table(['Callback', f'Seconds added to {STEPS} steps', 'Share'], rows)


def _held_by_lora(is_averaged: bool, device: str) -> tuple[int, int, int]:
    """Bytes in use after six steps, and those of the adapter and of the base model."""
    import peft
    import transformers

    from mmavg.huggingface import auto_average

    config = transformers.AutoConfig.from_pretrained(_LANGUAGE_MODEL)
    lora = peft.LoraConfig(r=128, target_modules='all-linear', fan_in_fan_out=True)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_config(config), lora)
    trained, total = model.get_nb_trainable_parameters()
    held: list[int] = []

    class Reading(transformers.TrainerCallback):
        def on_step_end(self, *arguments: Any, **objects: Any) -> None:
            held.append(meter.now())

    with TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder, max_steps=6, save_strategy='no', report_to='none', disable_tqdm=True
        )
        tokens = [dict(input_ids=[1, 2], labels=[1, 2])] * 8
        trainer = transformers.Trainer(model, settings, train_dataset=tokens, callbacks=[Reading()])
        trainer.remove_callback(transformers.PrinterCallback)
        if is_averaged:
            logging.getLogger('mmavg.training').setLevel(logging.WARNING)
            auto_average(trainer)
        meter = Meter(device)
        trainer.train()
    return held[-1], 4 * trained, 4 * (total - trained)


def measure_lora(device: str) -> str:
    plain, adapter, base = in_a_new_process(_held_by_lora, False, device)
    held = in_a_new_process(_held_by_lora, True, device)[0] - plain
    return (
        f'A LoRA fine-tune holds {held / 1e6:.0f} MB more: {held / adapter:.2f} copies of its '
        f'adapter of {adapter / 1e6:.0f} MB, beside a base model of {base / 1e6:.0f} MB.'
    )
