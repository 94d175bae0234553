extends: pacs_metanorm_short.yaml
dataset: folder_domains
data:
  target: null
  image_size: 112
trainer:
  max_steps: 500
