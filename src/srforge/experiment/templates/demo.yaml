# What `srforge demo` trains. The photographs are inside scikit-image's package, whose
# documentation gives each as CC0, as public domain, or as having no known copyright restrictions.
photographs: ???

model:
  _target: Compact
  params: {scale: 2}
  io: {inputs: {image: lr}, outputs: sr}
dataset:
  training:
    _target: ImageFolders
    params:
      folders: {hr: "${photographs}"}
      include: [brick, coffee, coins, grass, gravel, ihc, rocket, text]
      scale: 2
      channels: 3
  validation:
    _target: ImageFolders
    params:
      folders: {hr: "${photographs}"}
      include: [astronaut, camera, chelsea]
      scale: 2
      channels: 3
loss:
  _target: LossCombiner
  params:
    losses:
      - {_target: L1}
      - {_target: SSIM, params: {weight: 0.1}}
  io: {inputs: {x: sr, y: hr}}
validation_metrics:
  _target: protocol
  params: {name: sr-y, scale: 2}
  io: {inputs: {x: sr, y: hr}}
training: {epochs: 5, steps_per_epoch: 300, batch_size: 16, patch_size: 48}
