# MAML on Omniglot.
config: omniglot_maml_tuned.yaml
grid:
  seed_everything: [0, 1]
  norm:
    metanorm: {model.norm: metanorm}
    metanorm_gated: {model.norm: metanorm_gated}  # recorded with seed 0 only
    metabn: {model.norm: metabn}
    tasknorm_i: {model.norm: tasknorm_i}
    tbn: {model.norm: tbn, tests: {model.query_mode: [example, class]}}
