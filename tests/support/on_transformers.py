"""The contract suite's model in the Hugging Face Trainer."""

import torch.distributed as dist
from transformers import PretrainedConfig, PreTrainedModel, Trainer, TrainingArguments

from mmavg.huggingface import auto_average
from support.hosts import Outcome, column
from support.plain import Net, points, snapshot


class Config(PretrainedConfig):
    model_type = 'plain_net'


class Model(PreTrainedModel):
    config_class = Config
    main_input_name = 'x'

    def __init__(self, config, dropout=0.0):
        super().__init__(config)
        self.net = Net(dropout)
        self.post_init()

    def get_input_embeddings(self):
        return None

    def _init_weights(self, module):
        pass

    def forward(self, x, y):
        return {'loss': self.net(x, y).mean()}


def settings_of():
    size = 4 if dist.is_initialized() else 8
    return dict(
        num_train_epochs=4,
        per_device_train_batch_size=size,
        per_device_eval_batch_size=size,
        optim='sgd',
        learning_rate=0.3,
        lr_scheduler_type='constant',
        max_grad_norm=0,
        eval_strategy='epoch',
        save_strategy='epoch',
        save_total_limit=1,
        label_names=['y'],
        use_cpu=True,
        ddp_backend='gloo' if dist.is_initialized() else None,
        report_to='none',
        disable_tqdm=True,
    )


def trainer_in(folder, model=None, objects=(), **settings):
    data = dict(train_dataset=points('train'), eval_dataset=points('val'))
    arguments = TrainingArguments(str(folder), **{**settings_of(), **settings})
    return Trainer(model or Model(Config()), arguments, **{**data, **dict(objects)})


class Transformers:
    def train(self, folder, averaged=True, epochs=4, resume=False, noisy=False, **settings):
        trainer = trainer_in(folder, Model(Config(), 0.3 * noisy), num_train_epochs=epochs)
        averaging = auto_average(trainer, **settings) if averaged else None
        trainer.train(resume_from_checkpoint=resume and any(folder.glob('checkpoint-*')))
        scores = (column(trainer.state.log_history, key) for key in ('eval_loss', 'eval_swa_loss'))
        return Outcome(snapshot(trainer.model.net), *scores, averaging and averaging.best)

    def open(self, path):
        return Model.from_pretrained(path).net
