# Domain generalization on synthetic glyphs, with a small network trained from scratch. Needs no download.
algorithm: domain_generalization
dataset: generated_domains
seed_everything: 0
model:
  norm: metanorm
  backbone: conv4
  filters: 32
  lr: 3.0e-3
  schedule: one_cycle
data:
  target: paint
  classes: 10
  images_per_class: 100
  augment: false  # a flipped glyph is another glyph
trainer:
  max_steps: 400
  val_check_interval: 100
  gradient_clip_val: 5.0
