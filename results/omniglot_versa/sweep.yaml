# VERSA on Omniglot.
config: omniglot_versa_short.yaml
grid:
  seed_everything: [0]
  norm:
    metanorm: {model.norm: metanorm, model.torch_dropout: true}
    tbn: {model.norm: tbn, model.torch_dropout: true}
    metanorm_gated: {model.norm: metanorm_gated}
