# Multi-frame super-resolution, laid out as PROBA-V is. It trains as written, on synthetic scenes.
# For real data, edit the lines marked CHANGE. Then: srforge check multiframe.yaml
data: <data>  # CHANGE: holds the folders named below, each with a folder per scene
files: {lrs: LR*.png, qms: QM*.png, hr: HR.png, hr_mask: SM.png}  # CHANGE: frames, target, masks
register: {_target: RegisterFrames}  # aligns lrs and qms, and adds shift_kernels

model:
  _target: FrameFusion
  params: {scale: 3, channels: 1, features: 16, blocks: 2}  # CHANGE: real scenes repay 32 and 4 or more
  io:  # alphas tells frames from padding
    inputs: {lrs: lrs, masks: qms, shift_kernels: shift_kernels, alphas: alphas}
    outputs: sr
dataset:
  training:
    _target: LazyDataset
    params: {root: "${data}/training", mappings: "${files}", masks: [qms, hr_mask], transforms: "${register}"}
  validation:
    _target: LazyDataset
    params: {root: "${data}/validation", mappings: "${files}", masks: [qms, hr_mask], transforms: "${register}"}
loss:  # L1 at the best shift, with the difference in brightness removed, over clear pixels
  _target: CorrectedLoss
  params: {base_metric: {_target: L1}, border: 3, name: cL1}
  io: {inputs: {x: sr, y: hr, y_mask: hr_mask}}
validation_metrics:  # cPSNR and cSSIM
  _target: protocol
  params: {name: probav}
  io: {inputs: {x: sr, y: hr, y_mask: hr_mask}}
training:
  epochs: 4  # CHANGE: real scenes need thousands of steps
  steps_per_epoch: 50
  batch_size: 8
  patch_size: 48  # target pixels; a multiple of the scale
