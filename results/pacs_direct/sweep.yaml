# The paper's own MetaNorm on PACS at 112 px, with and without its KL. Give the official lists with --data.lists.
config: pacs_metanorm_short.yaml
model: {lr: 1.0e-4}  # metanorm_direct diverges at the preset's rate for other norms
grid:
  seed_everything: [0]
  data.target: [sketch]
  norm:
    frozen: {model.norm: frozen}
    metanorm_direct: {model.norm: metanorm_direct, model.kl_weight: 10, model.hypernet_lr: 2.0e-4}
    no_kl: {model.norm: metanorm_direct, model.kl_weight: 0, model.hypernet_lr: 2.0e-4}
    no_kl_slow: {model.norm: metanorm_direct, model.kl_weight: 0, model.hypernet_lr: 2.0e-5}
