# The norms on Few-shot DomainNet, with MetaNorm in both scopes (Table 5 of its paper).
# Under MAML, metanorm_example may need --model.inner_lr 0.02.
grid:
  seed_everything: [0, 1, 2]
  learner:
    protonet: {config: domainnet_protonet.yaml}
    maml: {config: domainnet_maml.yaml}
  data.shots: [1, 5]
  norm:
    tbn: {model.norm: tbn}
    none: {model.norm: none}
    cbn: {model.norm: cbn}
    metabn: {model.norm: metabn}
    tasknorm_l: {model.norm: tasknorm_l}
    tasknorm_i: {model.norm: tasknorm_i}
    metanorm_direct_support: {model.norm: metanorm_direct, model.norm_options.scope: support}  # Algorithm 3
    metanorm_direct: {model.norm: metanorm_direct, model.norm_options.scope: example}  # Eq. 11
    metanorm_support: {model.norm: metanorm, model.norm_options.scope: support}
    metanorm_example: {model.norm: metanorm, model.norm_options.scope: example}
