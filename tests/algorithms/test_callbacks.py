"""What a model brings to a user's own Trainer."""

import pytest
import pytorch_lightning as pl
from pytorch_lightning.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from torch.utils.data import DataLoader

from mnorm.algorithms import ProtoNet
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
