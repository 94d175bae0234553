# A quicker form of measured_omniglot_maml_tuned.yaml, with the short recipe and more norms.
config: omniglot_maml_short.yaml
grid:
  seed_everything: [0]
  norm:
    metanorm: {model.norm: metanorm}
    metanorm_no_kl: {model.norm: metanorm, model.kl_weight: 0}
    metabn: {model.norm: metabn}
    tasknorm_i: {model.norm: tasknorm_i}
    tbn: {model.norm: tbn, tests: {model.query_mode: [example, class]}}
    cbn: {model.norm: cbn}
