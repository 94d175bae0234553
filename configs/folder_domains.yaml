# Domain generalization on your own <domain>/<class>/<image> folders. Set --data.root and --data.target.
algorithm: domain_generalization
dataset: folder_domains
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
  target: null
  image_size: 112  # with a GPU, 224 suits the pretrained weights better
trainer:
  max_steps: 500
  val_check_interval: 100
  gradient_clip_val: 5.0
