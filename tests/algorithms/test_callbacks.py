"""What a model brings to a user's own Trainer."""

import inspect
from itertools import islice

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset

from data_modules import GeneratedFewShot
from mnorm.algorithms import ALGORITHMS, DomainGeneralization, ProtoNet
from mnorm.algorithms.callbacks import CALLBACKS
from tests.algorithms.tasks import episode, spec_for


class Extending(ProtoNet):
    def configure_callbacks(self):
        return [*super().configure_callbacks(), EarlyStopping("val/accuracy")]


class Stopping:
    def configure_callbacks(self):
        return EarlyStopping("val/accuracy")


class WithoutSuper(Stopping, ProtoNet):
    pass


class ReturningNothing(ProtoNet):
    def validation_step(self, batch, batch_index):
        super().validation_step(batch, batch_index)


def loader(count):
    return DataLoader([[episode(number=number)] for number in range(count)], batch_size=None)


def trainer_in(folder, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return pl.Trainer(accelerator="cpu", precision=64, default_root_dir=folder, **quiet | options)


@pytest.mark.parametrize("kind", [ProtoNet, Extending, WithoutSuper, ReturningNothing])
def test_the_last_step_is_validated_and_the_test_is_scored_and_probed(kind, tmp_path, caplog):
    model, best = kind(spec_for("protonet"), norm="tbn", filters=2), ModelCheckpoint(monitor="val/accuracy")
    trainer = trainer_in(tmp_path, max_steps=2, callbacks=[best], num_sanity_val_steps=0)
    trainer.fit(model, loader(5), loader(2))
    assert float(best.best_model_score) == pytest.approx(model.evaluation.accuracy.mean)
    assert (model.evaluation.accuracy.n, model.transductive) == (2, False)

    (logged,) = trainer.test(model, loader(3), verbose=False)
    assert logged["test/accuracy"] == pytest.approx(model.evaluation.accuracy.mean)
    assert (model.evaluation.accuracy.n, model.transductive) == (3, True)
    assert {sum(isinstance(callback, ours) for callback in trainer.callbacks) for ours in CALLBACKS} == {1}
    assert (trainer.early_stopping_callback is not None) == (kind in (Extending, WithoutSuper))
    assert "MeasureAccuracy" not in caplog.text  # Lightning's note on callbacks that it replaces


def test_a_users_callback_sees_the_learning_rate_and_alpha_that_the_update_used(tmp_path):
    seen = []
    watch = LambdaCallback(on_train_batch_end=lambda trainer, *_: seen.append(dict(trainer.callback_metrics)))
    model = ProtoNet(spec_for("protonet"), norm="tasknorm_i", filters=2, lr=0.5, schedule="halving", halve_every=1)
    trainer_in(tmp_path, max_steps=2, log_every_n_steps=1, callbacks=[watch]).fit(model, loader(2), loader(1))
    assert [float(logs["lr/backbone"]) for logs in seen] == [0.5, 0.25]
    assert [float(logs["alpha/block1.norm"]) == 0.5 for logs in seen] == [True, False]


def test_a_users_callback_and_the_progress_bar_see_this_validations_scores(tmp_path):
    model, seen = ProtoNet(spec_for("protonet"), norm="metabn", filters=2), []

    def look(trainer, model):
        seen.append((float(trainer.callback_metrics["val/cross_entropy"]), model.evaluation.cross_entropy))

    watch = LambdaCallback(on_validation_epoch_end=look)
    trainer = trainer_in(tmp_path, max_steps=2, val_check_interval=1, num_sanity_val_steps=0, callbacks=[watch])
    trainer.fit(model, loader(2), loader(1))
    logged, true = zip(*seen, strict=True)
    assert logged == pytest.approx(true)
    assert true[0] != pytest.approx(true[1])
    assert trainer.progress_bar_metrics.keys() == {"train/loss", "val/accuracy"}


def test_episodes_follow_seed_everything_and_need_no_trainer():
    def third_episode(global_seed, **options):
        pl.seed_everything(global_seed, verbose=False)
        data = GeneratedFewShot(classes=25, queries=2, **options)
        return next(islice(data.train_dataloader(), 2, None))[0].support_images

    assert not torch.equal(third_episode(1), third_episode(2))
    assert torch.equal(third_episode(1), third_episode(2, seed=1))


@pytest.mark.parametrize("with_domains", [True, False])
def test_a_plain_loader_of_images_and_labels_trains_and_scores_each_image(tmp_path, with_domains):
    images, labels = torch.rand(12, 3, 16, 16).double(), torch.arange(12) // 4
    columns = (images, labels, torch.arange(12) % 3) if with_domains else (images, labels)
    plain = DataLoader(TensorDataset(*columns), batch_size=6)
    model = DomainGeneralization(spec_for("domain_generalization"), norm="metanorm_gated", backbone="conv4", filters=2)
    trainer_in(tmp_path, max_steps=2).fit(model, plain, plain)
    trainer_in(tmp_path).test(model, plain, verbose=False)
    assert model.loss_terms["train/kl"] > 0
    assert model.evaluation.accuracy.n == 12
    expected = torch.nn.functional.cross_entropy(model.double().eval()(images), labels)
    assert model.evaluation.cross_entropy == pytest.approx(expected.item())


@pytest.mark.parametrize("kind", ALGORITHMS.values())
def test_the_signature_shows_the_arguments_of_the_base_classes(kind):
    assert {"spec", "norm", "lr", "kl_weight"} <= inspect.signature(kind).parameters.keys()
