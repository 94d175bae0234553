# The MetaNorm paper's Table 1 on PACS: its own form, with and without the KL term. Give the official lists with --data.lists.
config: pacs_metanorm.yaml
trainer: {precision: bf16-mixed}
grid:
  seed_everything: [0]
  norm:
    metanorm_direct: {model.norm: metanorm_direct}
    metanorm_direct_no_kl: {model.norm: metanorm_direct, model.kl_weight: 0}
  data.target: [art_painting, cartoon, photo, sketch]
