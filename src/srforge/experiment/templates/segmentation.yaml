# A class for each pixel, from labels in colour. It trains as written, on synthetic land cover.
# For real data, edit the lines marked CHANGE. Then: srforge check segmentation.yaml
data: <data>  # CHANGE: holds the folders named below
classes: {land: "#D2B48C", water: "#1E90FF", road: "#404040", building: [220, 20, 60]}  # CHANGE
unlabelled: []  # CHANGE: colours that are no class. They are read as 255

model:
  _target: UNet
  params: {classes: 4, encoder: null}  # CHANGE: their number; resnet18.a1_in1k is a pretrained encoder
  io: {inputs: {image: image}, outputs: logits}
dataset:
  training:
    _target: ImageFolders
    params:
      folders: {image: "${data}/training/images", label: "${data}/training/labels"}  # CHANGE
      labels: [label]
      classes: ${classes}
      ignore_colours: ${unlabelled}
  validation:
    _target: ImageFolders
    params:
      folders: {image: "${data}/validation/images", label: "${data}/validation/labels"}  # CHANGE
      labels: [label]
      classes: ${classes}
      ignore_colours: ${unlabelled}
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
training: {epochs: 4, steps_per_epoch: 20, batch_size: 8, patch_size: 32, favour_rare: label}  # CHANGE: far more, patches of 256
