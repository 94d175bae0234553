# Five norms on PACS at 112 px, with one seed: see docs/tuning.md. Give the official lists with --data.lists.
config: pacs_metanorm_short.yaml
trainer: {precision: bf16-mixed}
grid:
  seed_everything: [0]
  data.target: [art_painting, cartoon, photo, sketch]
  norm:
    cbn: {model.norm: cbn}
    frozen: {model.norm: frozen}
    dson: {model.norm: dson}
    metanorm: {model.norm: metanorm}
    metanorm_no_kl: {model.norm: metanorm, model.kl_weight: 0}
