model:
  _target: Compact
  params: {scale: 2, features: 4}
  io: {inputs: {image: lr}, outputs: sr}
dataset:
  training: {_target: ImageFolders, params: {folders: {hr: data/train}, scale: 2, transforms: "${steps}"}}
  validation: {_target: ImageFolders, params: {folders: {hr: data/val}, scale: 2, transforms: "${steps}"}}
  test: {_target: ImageFolders, params: {folders: {hr: data/test}, scale: 2, transforms: "${steps}"}}
loss: {_target: Charbonnier, io: {inputs: {x: sr, y: hr}}}
validation_metrics: {_target: protocol, params: {name: sr-y, scale: 2}, io: {inputs: {x: sr, y: hr}}}
training: {epochs: 4, steps_per_epoch: 10, patch_size: 16}
steps:
  - _target: Standardize
    params: {mean: 0.5, std: 0.5}
    io: {inputs: [{image: lr}, {image: hr}]}
