extends: pacs_metanorm.yaml
model:
  lr: 1.0e-3
data:
  image_size: 112
trainer:
  max_steps: 200
