# Land cover in "Semantic segmentation of aerial imagery" (Humans in the Loop and the Mohammed Bin
# Rashid Space Centre). Trains on tiles 1 and 2, and tests on tile 3. Needs timm.
#   srforge train examples/dubai.yaml data=FOLDER
#   srforge test runs/dubai
data: ???  # holds Tile 1, Tile 2 and Tile 3
classes: {land: 8429F6, water: E2A929, road: 6EC1E4, building: 3C1098, vegetation: FEDD3A}
unlabelled: [9B9B9B, black]

model:
  _target: UNet
  params: {classes: 5, encoder: resnet18.a1_in1k}
  io: {inputs: {image: image}, outputs: logits}
dataset:
  training:
    _target: ConcatDataset
    params:
      datasets:
        - _target: ImageFolders
          params:
            <<: &tile1
              <<: &labels {labels: [label], classes: "${classes}", ignore_colours: "${unlabelled}"}
              folders: {image: "${data}/Tile 1/images", label: "${data}/Tile 1/masks"}
            exclude: "*_007"
        - _target: ImageFolders
          params:
            <<: &tile2
              <<: *labels
              folders: {image: "${data}/Tile 2/images", label: "${data}/Tile 2/masks"}
            exclude: "*_007"
  validation:
    _target: ConcatDataset
    params:
      datasets:
        - {_target: ImageFolders, params: {<<: *tile1, include: "*_007"}}
        - {_target: ImageFolders, params: {<<: *tile2, include: "*_007"}}
  test:
    _target: ImageFolders
    params: {<<: *labels, folders: {image: "${data}/Tile 3/images", label: "${data}/Tile 3/masks"}}
loss:
  _target: LossCombiner
  params:
    losses:
      - {_target: CrossEntropy, params: {from_logits: true, ignore: 255}, io: {inputs: {x: logits, y: label}}}
      - {_target: DiceLoss, params: {classes: "${classes}", from_logits: true, ignore: 255}, io: {inputs: {x: logits, y: label}}}
validation_metrics:
  _target: protocol
  params: {name: classes, classes: "${classes}", ignore: 255}
  io: {inputs: {x: logits, y: label}}
optimizer: {_target: default_optimizer, params: {kind: adamw}}
training: {epochs: 3, steps_per_epoch: 100, batch_size: 8, patch_size: 96, lr: 1e-3, favour_rare: label}
