# VERSA on Omniglot.
config: omniglot_versa_short.yaml
grid:
  seed_everything: [0]
  norm:
    metanorm: {model.norm: metanorm}
    tbn: {model.norm: tbn}
    metanorm_gated: {model.norm: metanorm_gated}
