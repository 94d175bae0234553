algorithm: domain_generalization
dataset: pacs
seed_everything: 0
model:
  norm: metanorm
  norm_options: {gated: true, layers: 10, hidden: 32, kl_target: computed}
  kl_weight: 0.1
  pretrained: timm/resnet18.tv_in1k
  lr: 5.0e-5
  head_lr: 1.0e-3
  hypernet_lr: 1.0e-3
  average_decay: 0.998
data:
  root: data
  target: sketch
  image_size: 224
  batch_size: null
  augment: styles
trainer:
  max_steps: 2000
  val_check_interval: 100
  gradient_clip_val: 5.0
