extends: pacs_metanorm.yaml
model:
  pretrained: timm/resnet18.a1_in1k
  lr: 1.0e-3
  hypernet_lr: 2.0e-4
  schedule: one_cycle
  average_decay: null
data:
  image_size: 112
  augment: true
trainer:
  max_steps: 200
