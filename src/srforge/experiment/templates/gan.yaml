# Adversarial super-resolution. It trains as written, on synthetic pictures.
# For real data, edit the lines marked CHANGE. Then: srforge check gan.yaml
data: <data>  # CHANGE: holds the folders of high-resolution images named below

model:
  _target: GANModel
  params:  # CHANGE: ESRGAN has an RRDBNet, and 64 features in its discriminator
    generator: {_target: Compact, params: {scale: 2}, io: {inputs: {image: lr}, outputs: sr}}
    discriminator: {_target: UNetDiscriminatorSN, params: {features: 8}}
dataset:
  training: {_target: ImageFolders, params: {folders: {hr: "${data}/training"}, scale: 2}}  # CHANGE
  validation: {_target: ImageFolders, params: {folders: {hr: "${data}/validation"}, scale: 2}}  # CHANGE
loss:
  _target: LossCombiner
  params:
    losses:
      - {_target: L1, io: {inputs: {x: sr, y: hr}}}
      # - {_target: LPIPS, params: {weight: 0.1}, io: {inputs: {x: sr, y: hr}}}  # downloads a network
training_runner:
  _target: GANTrainingRunner
  params:
    d_criterion: {_target: GANDiscriminatorLoss}
    g_criterion:
      _target: LossScheduler
      params:
        schedule:
          0: {_target: GANGeneratorLoss, params: {weight: 0}}  # L1 alone
          # CHANGE the 1: a real warm-up lasts until L1 stops falling, often 100,000 steps or more.
          # Or start from a trained generator, with training.init_from: runs/sisr
          1: {_target: GANGeneratorLoss, params: {weight: 0.005}}
# PSNR picks the best epoch, and favours the warm-up. For looks, use model_last or validate on LPIPS.
validation_metrics: {_target: protocol, params: {name: rgb}, io: {inputs: {x: sr, y: hr}}}
training: {epochs: 3, steps_per_epoch: 50, batch_size: 8, patch_size: 32}  # CHANGE: far more, patches of 128
