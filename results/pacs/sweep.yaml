# PACS with the preset as it ships. Give the official lists with --data.lists.
config: pacs_metanorm.yaml
trainer: {precision: bf16-mixed}
grid:
  seed_everything: [0, 1, 2]
  model.norm: [metanorm_gated, frozen, instcal]
  data.target: [art_painting, cartoon, photo, sketch]
