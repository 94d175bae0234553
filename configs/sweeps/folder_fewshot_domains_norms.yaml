# The norms for few-shot learning across your own domains, or Office-31's. Set --data.root and --data.target.
config: folder_fewshot_domains.yaml
grid:
  seed_everything: [0, 1, 2]
  norm:
    frozen: {model.norm: frozen}
    tbn: {model.norm: tbn}
    metabn: {model.norm: metabn}
    tasknorm_i: {model.norm: tasknorm_i}
    metanorm_support: {model.norm: metanorm, model.norm_options.scope: support}
    metanorm_example: {model.norm: metanorm, model.norm_options.scope: example}
