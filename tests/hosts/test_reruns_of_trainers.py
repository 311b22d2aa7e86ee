"""Reruns, resumes and saved-again logs of Lightning and the Trainer."""

import json
import tracemalloc
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support.commands import error_of
from support.plain import batches, loss_of
from support.reference import assert_same

import mmavg


class TestTrainer:
    @pytest.fixture(autouse=True)
    def parts(self):
        pytest.importorskip('transformers')
        from support import on_transformers

        self.on = on_transformers

    def with_a_frozen_backbone(self):
        """Its tensor is the last in the file, and longer than the end that a checksum covers."""
        model = self.on.Model(self.on.Config())
        model.unused = torch.nn.Parameter(torch.ones(50_000), requires_grad=False)
        return model

    @pytest.mark.parametrize('second_has_mmavg', [False, True])
    def test_of_two_runs_with_a_frozen_backbone_the_second_counts(self, tmp_path, second_has_mmavg):
        from mmavg.huggingface import auto_average

        folder = tmp_path / 'run'
        for rate, has_mmavg in ((0.3, True), (0.001, second_has_mmavg)):
            model = self.with_a_frozen_backbone()
            trainer = self.on.trainer_in(folder, model, learning_rate=rate, save_total_limit=None)
            if has_mmavg:
                auto_average(trainer, method=mmavg.Uniform())
            trainer.train()
        rows = trainer.state.log_history
        scores = [row[key] for row in rows for key in ('eval_loss', 'eval_swa_loss') if key in row]
        best = mmavg.report(folder).deploy
        assert best.score == min(scores)
        assert mmavg.export(folder, tmp_path / 'model').source == best.path
        assert loss_of(self.on.Model.from_pretrained(best.path).net) == pytest.approx(best.score)
        if not second_has_mmavg:
            with pytest.raises(mmavg.InputError, match='no running average'):
                mmavg.average(folder, from_state=True, out=tmp_path / 'state')
            return
        mmavg.average(folder, from_state=True, out=tmp_path / 'state')
        ends = tmp_path / 'state', folder / '_mmavg/swa_model_16'
        assert_same(*(load_file(each / 'model.safetensors') for each in ends))

    def test_a_state_that_another_program_saved_again_gives_the_same_result(self, tmp_path):
        self.on.trainer_in(tmp_path, save_total_limit=None, num_train_epochs=6).train()
        before = mmavg.report(tmp_path)
        path = tmp_path / 'checkpoint-24/trainer_state.json'
        state = json.loads(path.read_text(), parse_float=lambda text: shortest(float(text)))
        path.write_text(json.dumps(state, sort_keys=True), encoding='utf-8-sig')
        after = mmavg.report(tmp_path)
        assert (after.deploy, after.validations) == (before.deploy, before.validations)
        assert before.deploy.step != 24

    def test_a_state_that_is_no_json_is_named_unless_a_kill_cut_it_short(self, tmp_path, capsys):
        self.on.trainer_in(tmp_path, save_total_limit=None).train()
        path = tmp_path / 'checkpoint-16/trainer_state.json'
        text = path.read_text()
        path.write_text(f'// Edited.\n{text}')
        assert f'{path} is no longer the JSON' in error_of(capsys, 'report', tmp_path)
        path.write_text(text[: text.index('}') + 1])
        assert mmavg.report(tmp_path).progress == [12, 16]
        with open(path, 'a') as stream:
            stream.truncate(201 * 10**6)
        assert 'up to 200' in error_of(capsys, 'report', tmp_path)

    def test_an_evaluator_alone_ranks_by_its_primary_metric(self, tmp_path):
        library = pytest.importorskip('sentence_transformers')
        from sentence_transformers.sentence_transformer import evaluation, losses
        from support import tiny_transformers as tiny

        from mmavg.huggingface import auto_average

        texts = [' '.join(tiny.WORDS[4 + (n * k) % 7] for k in range(1, 5)) for n in range(32)]
        columns = dict(anchor=texts, positive=texts[::-1])
        model = tiny.sentence_model(tmp_path / 'base')
        evaluator = evaluation.EmbeddingSimilarityEvaluator(texts, texts[::-1], list(range(32)))
        settings = {**self.on.settings_of(), 'label_names': None, 'learning_rate': 0.003}
        trainer = library.SentenceTransformerTrainer(
            model,
            library.SentenceTransformerTrainingArguments(str(tmp_path / 'run'), **settings),
            train_dataset=pytest.importorskip('datasets').Dataset.from_dict(columns),
            loss=losses.MultipleNegativesRankingLoss(model),
            evaluator=evaluator,
        )
        averaging = auto_average(trainer)
        trainer.train()
        found = mmavg.report(tmp_path / 'run')
        assert (found.key, found.rule) == ('eval_spearman_cosine', 'greater')
        assert found.deploy == averaging.best and not found.problems
        again = evaluator(library.SentenceTransformer(found.deploy.path, device='cpu'))
        assert again['spearman_cosine'] == pytest.approx(found.deploy.score, abs=1e-3)


def shortest(number):
    """As JavaScript writes a number."""
    return int(number) if number.is_integer() else number


class TestLightning:
    @pytest.fixture(autouse=True)
    def parts(self):
        self.pl = pytest.importorskip('lightning.pytorch')
        from support import on_lightning

        self.on = on_lightning

    def fit(self, folder, *callbacks, module=None, resumed=None, **settings):
        trainer = self.on.trainer_in(folder, *callbacks, **settings)
        trainer.fit(module or self.on.Module(), batches('train'), batches('val'), ckpt_path=resumed)
        return trainer

    def test_a_resumed_run_is_one_run_in_all_of_its_versions(self, tmp_path):
        from mmavg.lightning import AutoAverage

        root, resumed = tmp_path / 'run', None
        for epochs in (2, 4, 6):
            trainer = self.fit(root, averaging := AutoAverage(), resumed=resumed, max_epochs=epochs)
            resumed = trainer.checkpoint_callback.best_model_path
        assert 'version_2' in resumed and 'swa' in averaging.best.path
        for given in (root, trainer.log_dir, root / 'lightning_logs/version_0'):
            assert mmavg.report(given).deploy == averaging.best
            assert (
                mmavg.export(given, tmp_path / 'a.ckpt', force=True).source == averaging.best.path
            )
        assert mmavg.average(root, last=2, out=tmp_path / 'b.ckpt').sources[-1] == resumed

    def test_a_tie_goes_to_the_checkpoint_that_lightning_names(self, tmp_path):
        class Stuck(self.on.Module):
            def validation_step(self, batch, batch_idx):
                self.log('val_acc', 0.5, batch_size=8)

        saver = self.pl.callbacks.ModelCheckpoint(monitor='val_acc', mode='max', save_top_k=-1)
        self.fit(tmp_path, saver, module=Stuck())
        assert mmavg.report(tmp_path).deploy.path == saver.best_model_path
        assert 'epoch=0' in saver.best_model_path

    def test_a_search_calls_lightning_s_own_average_by_its_name(self, tmp_path):
        if not hasattr(self.pl.callbacks, 'WeightAveraging'):
            pytest.skip('needs a newer Lightning')
        saver = self.pl.callbacks.ModelCheckpoint(save_top_k=-1)
        self.fit(tmp_path, saver, self.pl.callbacks.WeightAveraging())
        scorer = mmavg.Scorer(self.on.Module(), lambda module: {'val_loss': 0.5})
        text = str(mmavg.search(scorer, tmp_path))
        assert "Lightning's WeightAveraging" in text and 'MMEngine' not in text

    def test_a_length_that_is_a_float_gives_the_status(self, tmp_path):
        from mmavg.lightning import AutoAverage

        self.fit(tmp_path, AutoAverage(), max_steps=1e1, max_epochs=None)
        found = mmavg.report(tmp_path)
        assert (found.status, found.progress) == ('finished', [10, 10])

    def logged_run(self, folder):
        trainer = self.fit(folder, self.pl.callbacks.ModelCheckpoint(save_top_k=-1))
        return Path(trainer.logger.log_dir, 'metrics.csv')

    def test_a_log_with_semicolons_is_named_and_the_checkpoints_can_be_averaged(
        self, tmp_path, capsys
    ):
        log = self.logged_run(tmp_path)
        log.write_text(log.read_text().replace(',', ';'))
        line = error_of(capsys, 'report', tmp_path)
        assert str(log) in line and 'commas' in line
        assert len(mmavg.average(tmp_path, last=2, out=tmp_path / 'out/a.ckpt').sources) == 2

    def test_a_long_log_is_streamed_and_one_past_the_limit_is_refused(self, tmp_path, capsys):
        log = self.logged_run(tmp_path)
        best = mmavg.report(tmp_path).deploy
        with open(log, 'a') as stream:
            stream.write('3,15,\n' * 100_000)
        tracemalloc.start()
        assert mmavg.report(tmp_path).deploy == best
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 4 * 10**6
        with open(log, 'a') as stream:
            stream.truncate(4 * 10**9 + 1)  # A sparse file.
        assert 'up to 4' in error_of(capsys, 'report', tmp_path)
