# Gated MetaNorm on Office-Home, with the recipe of pacs_metanorm.yaml.
extends: pacs_metanorm.yaml
dataset: officehome
data:
  target: clipart
