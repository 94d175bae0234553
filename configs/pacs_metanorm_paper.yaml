# The paper's own MetaNorm, metanorm_direct, on PACS.
# The paper gives no recipe, so this is that of pacs_metanorm.yaml. docs/results.md measures it.
extends: pacs_metanorm.yaml
model:
  norm: metanorm_direct
