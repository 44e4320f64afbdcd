model:
  _target: Compact
  params: {scale: 2, features: 4, depth: 1}
  io: {inputs: {image: lr}, outputs: sr}
dataset:
  training: {_target: ImageFolders, params: {folders: {hr: data/train}, scale: 2}}
  validation: {_target: ImageFolders, params: {folders: {hr: data/val}, scale: 2}}
  test: {_target: ImageFolders, params: {folders: {hr: data/test}, scale: 2}}
loss: {_target: Charbonnier, io: {inputs: {x: sr, y: hr}}}
validation_metrics: {_target: protocol, params: {name: sr-y, scale: 2}, io: {inputs: {x: sr, y: hr}}}
optimizer: {_target: torch.optim.AdamW, params: {lr: 0.01}}
training: {epochs: 2, steps_per_epoch: 10, patch_size: 16, ema: 0.9, lr_milestones: [16], snapshot_every: 12}
