# PACS at 112 px. Give the official lists with --data.lists.
config: pacs_metanorm_short.yaml
grid:
  seed_everything: [0, 1, 2]
  data.target: [art_painting, cartoon, photo, sketch]
  model.norm: [frozen, metanorm_gated, instcal, cbn]
