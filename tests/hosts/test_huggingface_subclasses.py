"""Real subclasses of the Trainer, and a real search, each with and without mmavg."""

import pytest
import torch
from support.differential import is_ours
from support.plain import snapshot
from support.reference import assert_same

from mmavg import export, report, search

transformers = pytest.importorskip('transformers')
from support import tiny_transformers as tiny  # noqa: E402
from support.on_transformers import Config, Model, settings_of, trainer_in  # noqa: E402

from mmavg.huggingface import auto_average  # noqa: E402


def texts(seed):
    letters = torch.randint(4, 10, (48, 5), generator=torch.Generator().manual_seed(seed))
    return [' '.join(tiny.WORDS[each] for each in row) for row in letters]


def arguments(kind, folder, **settings):
    own = dict(label_names=None, logging_steps=3, load_best_model_at_end=True, bf16=False)
    own.update(save_total_limit=None)
    return kind(str(folder), **{**settings_of(), **own, **settings})


def splits(**columns):
    rows = pytest.importorskip('datasets').Dataset.from_dict(columns)
    return dict(train_dataset=rows.select(range(32)), eval_dataset=rows.select(range(32, 48)))


def translator(folder, saved=None):
    torch.manual_seed(0)
    sizes = dict(vocab_size=16, d_model=8, d_ff=8, d_kv=8, num_layers=1, num_heads=1)
    model = transformers.T5ForConditionalGeneration(
        transformers.T5Config(**sizes, decoder_start_token_id=0, eos_token_id=3)
    )
    settings = dict(predict_with_generate=True, generation_max_length=6)
    rows = tiny.rows_for(model)
    return transformers.Seq2SeqTrainer(
        type(model).from_pretrained(saved) if saved else model,
        arguments(transformers.Seq2SeqTrainingArguments, folder, **settings),
        train_dataset=rows[:32],
        eval_dataset=rows[32:],
        compute_metrics=lambda found: {'generated': found.predictions.mean()},
    )


def chatbot(folder, saved=None):
    trl, peft = pytest.importorskip('trl'), pytest.importorskip('peft')
    lora = peft.LoraConfig(task_type='CAUSAL_LM', target_modules=['c_attn'], fan_in_fan_out=True)
    return trl.SFTTrainer(
        peft.PeftModel.from_pretrained(tiny.gpt2(), saved) if saved else tiny.gpt2(),
        arguments(trl.SFTConfig, folder),
        processing_class=tiny.tokenizer(),
        peft_config=None if saved else lora,
        **splits(text=texts(0)),
    )


def embedder(folder, saved=None):
    library = pytest.importorskip('sentence_transformers')
    from sentence_transformers.sentence_transformer import evaluation, losses

    model = tiny.sentence_model(folder.parent / 'base')
    model = library.SentenceTransformer(saved, device='cpu') if saved else model
    return library.SentenceTransformerTrainer(
        model,
        arguments(library.SentenceTransformerTrainingArguments, folder, learning_rate=0.003),
        loss=losses.MultipleNegativesRankingLoss(model),
        evaluator=evaluation.EmbeddingSimilarityEvaluator(texts(2), texts(3), list(range(48))),
        **splits(anchor=texts(0), positive=texts(1)),
    )


def raw_rows(trainer):
    rows = (row for row in trainer.state.log_history if not any(map(is_ours, row)))
    return [{k: v for k, v in row.items() if 'time' not in k and 'second' not in k} for row in rows]


@pytest.mark.parametrize('make', [translator, chatbot, embedder])
def test_a_subclass_trains_as_before_and_ends_with_the_best_weights(tmp_path, make):
    (plain := make(tmp_path / 'plain')).train()
    averaging = auto_average(trainer := make(tmp_path / 'run'))
    trainer.train()
    assert raw_rows(trainer) == raw_rows(plain)
    tables = ([p.read_text() for p in (tmp_path / n).glob('eval/*')] for n in ('plain', 'run'))
    assert next(tables) == next(tables)
    best, found = averaging.best, report(tmp_path / 'run')
    assert (found.problems, found.deploy) == ([], best) and best.score <= plain.state.best_metric
    assert sum('eval_swa_loss' in row for row in trainer.state.log_history) == 4

    (last,) = (tmp_path / 'run/_mmavg').glob('swa_model_*')
    logged = [row['eval_swa_loss'] for row in trainer.state.log_history if 'eval_swa_loss' in row]
    for path, score in ((best.path, best.score), (str(last), logged[-1])):
        assert make(tmp_path / 'check', path).evaluate()['eval_loss'] == pytest.approx(score)
    assert trainer.evaluate()['eval_loss'] == pytest.approx(best.score)
    loaded = snapshot(trainer.model)
    for parameter in (each for each in trainer.model.parameters() if each.requires_grad):
        parameter.data += 1
    averaging.load_best()
    assert_same(snapshot(trainer.model), loaded)


@pytest.mark.parametrize('make', [chatbot, embedder])
def test_a_subclass_scores_a_search_of_its_run(tmp_path, make):
    (trainer := make(tmp_path / 'run')).train()
    before = snapshot(trainer.model)
    found = search(trainer, tmp_path / 'run', budget=5)
    assert_same(snapshot(trainer.model), before)
    assert found.baseline['val']['eval_loss'] == pytest.approx(trainer.state.best_metric)
    assert len({each['val']['eval_loss'] for each in found.candidates}) > 3
    untrained = search(make(tmp_path / 'new'), tmp_path / 'run', budget=2)
    assert untrained.baseline['val']['eval_loss'] == pytest.approx(trainer.state.best_metric)
    shipped = export(tmp_path / 'run', tmp_path / 'shipped')
    assert make(tmp_path / 'check', shipped.path).evaluate()['eval_loss'] == pytest.approx(
        shipped.score
    )


@pytest.mark.parametrize('work_dir', [None, 'ours'])
def test_a_search_finds_what_it_does_without_mmavg_and_each_trial_has_a_folder(tmp_path, work_dir):
    optuna = pytest.importorskip('optuna')

    class PruningTheLast(optuna.pruners.BasePruner):
        def prune(self, study, trial):
            return trial.number == 2

    def best_of(folder, averaged):
        rates = iter([0.001, 0.1, 0.2])
        trainer = trainer_in(folder)
        trainer.model_init = lambda: Model(Config(), 0.3)
        if averaged:
            auto_average(trainer, work_dir=work_dir and tmp_path / work_dir)
        best = trainer.hyperparameter_search(
            lambda trial: dict(learning_rate=next(rates)), n_trials=3, pruner=PruningTheLast()
        )
        return best.run_id, best.objective

    assert best_of(tmp_path / 'run', True) == best_of(tmp_path / 'plain', False)
    trials = [report(tmp_path / (work_dir or 'run') / f'run-{number}') for number in range(3)]
    assert [each.status for each in trials] == ['finished', 'finished', 'stopped']
    assert trials[0].deploy.score > trials[1].deploy.score
