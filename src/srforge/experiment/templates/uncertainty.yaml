# Super-resolution that also predicts its own error. It trains as written, on synthetic pictures.
# For real data, edit the lines marked CHANGE. Then: srforge check uncertainty.yaml
data: <data>  # CHANGE: holds the folders of high-resolution images named below
scale: 2  # CHANGE: 2, 3, 4, ...

model:
  _target: Compact
  params: {scale: "${scale}", log_var: true}
  io: {inputs: {image: lr}, outputs: [sr, log_var]}  # exp(log_var) estimates the absolute error
dataset:
  training:
    _target: ImageFolders
    params: {folders: {hr: "${data}/training"}, scale: "${scale}"}  # CHANGE
  validation:
    _target: ImageFolders
    params: {folders: {hr: "${data}/validation"}, scale: "${scale}"}  # CHANGE
loss:
  _target: LossCombiner
  params:
    losses:
      - _target: UncertaintyLoss  # the error, discounted where the model is unsure
        params: {base_metric: {_target: L1}}
        io: {inputs: {x: sr, y: hr, log_var: log_var}}
      - _target: Regularizer  # the price of being unsure: never leave it out
        io: {inputs: {x: log_var}}
validation_metrics:
  _target: LossCombiner
  params:
    losses:
      - {_target: protocol, params: {name: rgb}}  # PSNR picks the best epoch
      - {_target: Coverage, params: {level: 0.9}}  # the share within the 90% interval: 0.9 is right
      - {_target: AUSE, params: {weight: 0}}  # 0 if the uncertainty orders the errors perfectly
  io: {inputs: {x: sr, y: hr, log_var: log_var}}
training: {epochs: 4, steps_per_epoch: 100, patch_size: 48, lr: 1e-3}  # CHANGE: thousands of steps
