# Second-order MAML with MetaNorm on Omniglot, with the recipe that validated best. It is not the paper's.
# docs/results.md measures it.
extends: omniglot_maml_short.yaml
model:
  filters: 64
  lr: 3.0e-3
  first_order: false
  inner_steps: 1
  test_inner_steps: 1
  equal_head: true
  learn_inner_lr: true
by_norm:
  metanorm: {norm_options: {hidden: 32}}
data:
  batch_size: 16
trainer:
  max_steps: 1200
  val_check_interval: 200
  gradient_clip_val: 5.0
