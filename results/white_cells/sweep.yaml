# folder_sites.yaml at its full length, trained on the white cells of Barcelona alone.
# Give the folder of the labs with --data.root. Only dinov2 has been run with all three seeds.
config: folder_sites.yaml
data: {sources: [barcelona], target: bccd, made_sites: 0.75, augment: zoom}
tests:
  data.target: [bccd, cellavision, jiangxi]
  data.site_images: [0, 32]
grid:
  seed_everything: [0, 1, 2]
  norm:
    dinov2: {model.norm: native, model.pretrained: timm/vit_small_patch14_dinov2.lvd142m}
    convnext: {model.norm: native, model.pretrained: timm/convnext_atto.d2_in1k}
    frozen: {model.norm: frozen, model.pretrained: timm/resnet18.tv_in1k}
    metanorm_site: {model.norm: metanorm_site, model.pretrained: timm/resnet18.tv_in1k}
