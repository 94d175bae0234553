# The MetaNorm paper's Table 4, with the short PACS preset. Give the official lists with --data.lists.
config: pacs_metanorm_short.yaml
trainer: {precision: 32-true}
grid:
  seed_everything: [0, 1, 2]
  norm:
    frozen: {model.norm: frozen}
    metanorm_gated: {model.norm: metanorm_gated}
    instcal: {model.norm: instcal}
    metanorm_direct: {model.norm: metanorm_direct}
    ground_truth: {model.norm: metanorm_direct, model.norm_options.kl_target: meta_target}
    ground_truth_small_kl: {model.norm: metanorm_direct, model.norm_options.kl_target: meta_target, model.kl_weight: 1.0e-6}
    dson: {model.norm: dson}
    sn: {model.norm: sn}
    ibn_a: {model.norm: ibn_a}
    dsbn: {model.norm: dsbn}
    cbn: {model.norm: cbn}
  data.target: [art_painting, cartoon, photo, sketch]
