# The three-seed PACS table of docs/tuning.md, which lacks metanorm_no_kl. Give the official lists with --data.lists.
config: pacs_metanorm_short.yaml
grid:
  seed_everything: [0, 1, 2]
  data.target: [art_painting, cartoon, photo, sketch]
  norm:
    frozen: {model.norm: frozen}
    instcal: {model.norm: instcal, model.hypernet_lr: 1.0e-3}
    metanorm: {model.norm: metanorm}
    metanorm_no_kl: {model.norm: metanorm, model.kl_weight: 0}
