# ProtoNets with gated MetaNorm on miniImageNet, after pretraining. The paper has no such stage.
# Run first: mnorm fit --config miniimagenet_pretraining.yaml --run_dir lightning_logs/pretraining
extends: miniimagenet_protonet_tuned.yaml
model:
  pretrained: lightning_logs/pretraining/checkpoints/best.ckpt
  lr: 3.0e-4
by_norm:
  metanorm_gated: {lr: 1.0e-4}
  tasknorm_i: {lr: 1.0e-3}
data:
  train_ways: 5  # as at test, so that the norms learn from support sets of the size that they will get
  augment: crop
trainer:
  max_steps: 3200
  val_check_interval: 800
