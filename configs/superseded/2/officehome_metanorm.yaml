extends: pacs_metanorm.yaml
dataset: officehome
data:
  target: clipart
