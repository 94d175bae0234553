# ProtoNets with gated MetaNorm on miniImageNet, after pretraining. The paper has no such stage.
# Run first: mnorm fit --config miniimagenet_pretraining.yaml --run_dir lightning_logs/pretraining
extends: miniimagenet_protonet_tuned.yaml
model:
  pretrained: lightning_logs/pretraining/checkpoints/best.ckpt
  lr: 3.0e-4
trainer:
  max_steps: 800
  val_check_interval: 800
