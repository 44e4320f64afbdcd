# ×3 fusion of PROBA-V's frames, by one network for both bands, which trains on a CPU.
#   srforge train examples/probav.yaml train_data=FOLDER validation_data=FOLDER
# Each folder holds RED and NIR, with a folder for each scene.
train_data: ???
validation_data: ???
# norm=probav/norm.csv adds the challenge's own score.
norm: null
files: {lrs: LR*.png, qms: QM*.png, hr: HR.png, hr_mask: SM.png}
register: {_target: RegisterFrames}

model:
  _target: FrameFusion
  params: {scale: 3, features: 32, blocks: 4, frame_features: 16, training_frames: 10}
  io:
    inputs: {lrs: lrs, masks: qms, shift_kernels: shift_kernels, alphas: alphas}
    outputs: sr
dataset:
  training:
    _target: LazyDataset
    params: {root: "${train_data}", depth: 1, mappings: "${files}", masks: [qms, hr_mask], transforms: "${register}"}
  validation:
    _target: LazyDataset
    params: {root: "${validation_data}", depth: 1, mappings: "${files}", masks: [qms, hr_mask], transforms: "${register}"}
  groups: [RED, NIR]
loss:
  _target: CorrectedLoss
  params: {base_metric: {_target: PSNR, params: {data_range: 1}}, name: cPSNR}
  io: {inputs: {x: sr, y: hr, y_mask: hr_mask}}
validation_metrics:
  _target: protocol
  params: {name: probav, norm: "${norm}"}
  io: {inputs: {x: sr, y: hr, y_mask: hr_mask}}
# With all 1,160 scenes or a GPU, raise epochs first, then features, blocks and patch_size.
training: {epochs: 5, steps_per_epoch: 1000, batch_size: 4, patch_size: 144, lr: 0.008, ema: 0.995}
