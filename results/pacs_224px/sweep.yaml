# PACS at 224 px, at under a quarter of the preset's length. Give the official lists with --data.lists.
config: pacs_metanorm.yaml
model: {average_decay: 0.988}  # averages over about the same share of the run as the preset
data: {batch_size: 32}
trainer: {max_steps: 400, val_check_interval: 200, precision: bf16-mixed}
grid:
  seed_everything: [1]
  data.target: [art_painting, cartoon, photo, sketch]
  norm:
    frozen: {model.norm: frozen}
    metanorm_gated: {model.norm: metanorm_gated}
    metanorm_gated_no_kl: {model.norm: metanorm_gated, model.kl_weight: 0}
