# VERSA with gated MetaNorm on miniImageNet, for a CPU. The recipe is not the paper's.
# docs/results.md measures it.
extends: miniimagenet_versa.yaml
model:
  norm: metanorm_gated
  backbone: conv4_no_last_relu
  filters: 32
  lr: 5.0e-4
  schedule: one_cycle
by_norm:
  metanorm_gated: {norm_options: {hidden: 32, kl_target: computed}, kl_weight: 0.1, hypernet_lr: 1.0e-4}
data:
  queries: 15
  train_queries: 5
  batch_size: 4
trainer:
  max_steps: 5000
  val_check_interval: 2500
  gradient_clip_val: 5.0
