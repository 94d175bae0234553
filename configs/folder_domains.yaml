# Domain generalization on your own <domain>/<class>/<image> folders. Set --data.root and --data.target.
extends: pacs_metanorm.yaml
dataset: folder_domains
model:
  average_decay: 0.99
data:
  target: null
  image_size: 112  # with a GPU, 224 suits the pretrained weights better
trainer:
  max_steps: 500
