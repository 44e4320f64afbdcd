# ×4 enlargement of photographs by a network of 460,000 weights, which trains on a CPU.
#   srforge train examples/photos-x4.yaml train_data=FOLDER validation_data=FOLDER
train_data: ???
validation_data: ???

model:
  _target: Compact
  params: {scale: 4, features: 48, depth: 20, gated: true}
  io: {inputs: {image: lr}, outputs: sr}
dataset:
  training: {_target: ImageFolders, params: {folders: {hr: "${train_data}"}, scale: 4, channels: 3}}
  validation: {_target: ImageFolders, params: {folders: {hr: "${validation_data}"}, scale: 4, channels: 3}}
loss: {_target: L1, io: {inputs: {x: sr, y: hr}}}
validation_metrics:
  _target: protocol
  params: {name: sr-y, scale: 4}
  io: {inputs: {x: sr, y: hr}}
# With more photographs or a GPU, raise epochs first.
training: {epochs: 10, steps_per_epoch: 535, batch_size: 18, patch_size: 72, lr: 0.0015}
