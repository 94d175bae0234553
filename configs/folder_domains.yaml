# Domain generalization on your own <domain>/<class>/<image> folders. Set --data.root and --data.target.
# With --data.target none it trains on all domains, for deployment.
extends: pacs_metanorm_short.yaml
dataset: folder_domains
model:
  choose_by: balanced_accuracy
  norm: instcal  # it led on PACS at this size
data:
  even_classes: true
  augment: auto  # a flip or a change of colour might turn one of your classes into another
  target: null
  image_size: 112  # with a GPU, 224 suits the pretrained weights better
trainer:
  max_steps: 500
