# PACS with the preset as it ships. Give the official lists with --data.lists.
config: pacs_metanorm.yaml
grid:
  seed_everything: [0]
  model.norm: [metanorm_gated, frozen]
  data.target: [art_painting, cartoon, photo, sketch]
