# White cells at 112 px, trained on Barcelona alone. Give the folder of the labs with --data.root.
config: folder_sites.yaml
data: {sources: [barcelona], target: bccd}
trainer: {max_steps: 60, val_check_interval: 60, precision: bf16-mixed}
grid:
  seed_everything: [0, 1, 2]
  norm:
    metanorm_site:
      model.norm: metanorm_site
      tests: &with_and_without
        data.target: &labs [bccd, cellavision, jiangxi]
        site:
          none: {data.site_images: 0}
          few: &few {data.site_images: 4}
          many: &many {data.site_images: 32}
          one_class: &one_class {data.site_images: 16, data.site_of_one_class: true}
    frozen:  # it never runs the site images, so their number changes nothing
      model.norm: frozen
      tests: {data.target: *labs}
    adabn: {model.norm: adabn, tests: *with_and_without}
    metabn:
      model.norm: metabn
      tests: &only_with {data.target: *labs, site: {few: *few, many: *many, one_class: *one_class}}
    tasknorm_i: {model.norm: tasknorm_i, tests: *only_with}
    no_kl: {model.norm: metanorm_site, model.kl_weight: 0, tests: *with_and_without}
    dinov2_probe:
      model: {norm: native, pretrained: timm/vit_small_patch14_dinov2.lvd142m, probe_images: 1440, lr: 0, head_lr: 0}
      trainer: {max_steps: 1, val_check_interval: 1}
      tests: {data.target: *labs}
