extends: generated_fewshot_domains.yaml
by_norm:
  metanorm: {norm_options: {hidden: 4}}
  metanorm_direct: {norm_options: {hidden: 4}}
  metanorm_gated: {norm_options: {hidden: 4}}
