# Super-resolution of real photographs, as in Real-ESRGAN. It trains as written, on synthetic pictures.
# For real data, edit the lines marked CHANGE. Then: srforge check realworld.yaml
data: <data>  # CHANGE: holds the folders of clean, sharp photographs named below
scale: 4
transforms:  # Each patch gets new blur, noise and JPEG. Validation repeats its own in every epoch.
  - {_target: MakeShapeDivisibleBy, params: {divisor: "${scale}"}, io: {inputs: {image: hr}}}
  - {_target: RealWorldDegradation, params: {scale: "${scale}", sharpen: true}, io: {inputs: {image: hr}, outputs: lr}}

model:
  _target: GANModel
  params:  # CHANGE: Real-ESRGAN has an RRDBNet, and 64 features in its discriminator
    generator: {_target: Compact, params: {scale: "${scale}"}, io: {inputs: {image: lr}, outputs: sr}}
    discriminator: {_target: UNetDiscriminatorSN, params: {features: 8}}
dataset:
  training: {_target: ImageFolders, params: {folders: {hr: "${data}/training"}, transforms: "${transforms}"}}  # CHANGE
  validation: {_target: ImageFolders, params: {folders: {hr: "${data}/validation"}, transforms: "${transforms}"}}  # CHANGE
loss: {_target: L1, io: {inputs: {x: sr, y: hr}}}
training_runner:
  _target: GANTrainingRunner
  params:
    d_criterion: {_target: GANDiscriminatorLoss}
    g_criterion:
      _target: LossScheduler
      params:
        schedule:
          0: {_target: GANGeneratorLoss, params: {weight: 0}}  # The first stage: L1 alone
          1: {_target: GANGeneratorLoss, params: {weight: 0.005}}  # CHANGE the 1: the epoch in which L1 stops falling
# PSNR picks the best epoch, and favours the first stage. For looks, use model_last or validate on LPIPS.
validation_metrics: {_target: protocol, params: {name: rgb}, io: {inputs: {x: sr, y: hr}}}
training: {epochs: 3, steps_per_epoch: 50, batch_size: 8, patch_size: 64}  # CHANGE: far more, patches of 256, ema: 0.999
