# Second-order MAML with gated MetaNorm on miniImageNet, with the recipe that validated best. It is not the paper's.
# docs/results.md measures it.
extends: miniimagenet_maml.yaml
model:
  norm: metanorm_gated
  backbone: conv4_no_last_relu
  lr: 3.0e-3
  schedule: one_cycle
  first_order: false
  inner_steps: 1
  test_inner_steps: 1
  equal_head: true
  learn_inner_lr: true
by_norm:
  metanorm_gated: {norm_options: {hidden: 32, kl_target: computed}, kl_weight: 0.1}
data:
  queries: 15
  train_queries: 5
trainer:
  max_steps: 5000
  val_check_interval: 2500
  gradient_clip_val: 5.0
