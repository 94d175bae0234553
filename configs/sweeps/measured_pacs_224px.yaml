# The PACS table at 224 px of docs/results.md, which says which of these cells have run.
# Give the official lists with --data.lists.
config: pacs_metanorm.yaml
model: {average_decay: 0.988}  # averages over about the same share of the run as the preset
data: {batch_size: 32}
trainer: {max_steps: 400, val_check_interval: 200}
grid:
  seed_everything: [0, 1, 2]
  data.target: [art_painting, cartoon, photo, sketch]
  norm:
    frozen: {model.norm: frozen}
    metanorm: {model.norm: metanorm}
    instcal: {model.norm: instcal, model.hypernet_lr: 1.0e-3}
    metanorm_no_kl: {model.norm: metanorm, model.kl_weight: 0}
