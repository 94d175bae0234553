# Accuracy against the images of each source in a batch, on PACS (Figure 2 of the MetaNorm paper).
config: pacs_metanorm.yaml
grid:
  seed_everything: [0, 1, 2]
  data.target: [art_painting, cartoon, photo, sketch]
  model.norm: [frozen, metanorm_direct, metanorm_gated]
  data.batch_size: [48, 96, 192, 384, 768]  # 16 to 256 from each of the three sources
