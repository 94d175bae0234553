algorithm: domain_generalization
dataset: pacs
seed_everything: 0
model:
  norm: metanorm
  kl_weight: 1.0e-3
  pretrained: timm/resnet18.a1_in1k
  lr: 3.0e-4
  head_lr: 1.0e-3
  hypernet_lr: 1.0e-3
  schedule: one_cycle
data:
  root: data
  target: sketch
  image_size: 224
  batch_size: null
trainer:
  max_steps: 2000
  val_check_interval: 100
  gradient_clip_val: 5.0
