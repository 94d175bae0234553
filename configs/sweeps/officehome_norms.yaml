# The norms on Office-Home, with each domain held out in turn (Table 4 of the MetaNorm paper).
config: officehome_metanorm.yaml
grid:
  seed_everything: [0, 1, 2]
  data.target: [art, clipart, product, real_world]
  norm:
    cbn: {model.norm: cbn}
    frozen: {model.norm: frozen}
    ibn_a: {model.norm: ibn_a}
    ibn_b: {model.norm: ibn_b}
    dsbn: {model.norm: dsbn}
    sn: {model.norm: sn}
    dson: {model.norm: dson}
    metanorm_direct: {model.norm: metanorm_direct}
    metanorm_direct_ground_truth:  # its KL is about 1,000 times as large, and on PACS the paper's weight ruins training
      model: {norm: metanorm_direct, norm_options: {kl_target: meta_target}, kl_weight: 1.0e-6}
    metanorm_gated: {model.norm: metanorm_gated}
    metanorm_gated_no_kl: {model.norm: metanorm_gated, model.kl_weight: 0}
    metanorm_gated_ground_truth: {model.norm: metanorm_gated, model.norm_options.kl_target: meta_target}
