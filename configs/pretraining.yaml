# A first stage for any few-shot preset, from scratch: a classifier of all its training classes.
# Give it after that preset: --config omniglot_maml.yaml --config pretraining.yaml
algorithm: pretraining
model:
  norm: cbn
  pretrained: null
  cosine_scale: 10
  optimizer: sgd
  lr: 0.1
  weight_decay: 5.0e-4
  schedule: one_cycle
data:
  train_ways: null
  train_queries: 1
  batch_size: 8  # episodes: with 5 ways and 1 shot, 80 images
trainer:
  max_steps: 4000
  val_check_interval: 1000
  accumulate_grad_batches: 1
