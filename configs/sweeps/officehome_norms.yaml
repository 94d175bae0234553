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
    metanorm: {model.norm: metanorm}
    metanorm_no_kl: {model.norm: metanorm, model.kl_weight: 0}
    metanorm_ground_truth: {model.norm: metanorm, model.norm_options.kl_target: meta_target}
