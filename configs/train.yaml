defaults:
  - quiet
  - _self_
  - size: paper
  - network: transmorph
  - similarity: lncc
  - optimizer: adam
  - scheduler: polynomial
  - trainer: default
  - logger: default
  - callbacks: default
  - experiment: null
  - optional plugin_defaults@_global_.hydra.sweeper: ${hydra/sweeper}
  - optional plugin_defaults@_global_.hydra.launcher: ${hydra/launcher}
  - override hydra/launcher: local
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  help:
    header: |
      Train a network: experiment=quick data.subjects=SUBJECTS.csv out=DIR minutes=20
      docs/tutorials/training.md and docs/guides/experiments.md are the manual.

      Config groups, selected as in experiment=quick:
      $APP_CONFIG_GROUPS

      Their options are set as in optimizer.lr=1e-3, scheduler.warmup=0.02 or trainer.gradient_clip_val=1, and any
      argument of Lightning's Trainer as in +trainer.accumulate_grad_batches=2. --cfg job prints them all.

out: ???          # output directory for model.safetensors, the checkpoints and the logs
overwrite: false  # replace an existing model, or an unfinished run with other options
init: null        # pretrained model to fine-tune; its architecture is used
seed: 0

# The training budget, which also sets the length of the learning rate schedule. The first limit reached ends the run.
# Repeating a run's options with a larger limit extends that run.
steps: null
minutes: null
epochs: 500       # used only if steps and minutes are both null

save_seconds: null  # checkpoint interval; null uses 5 s, or longer if saving would take over 2% of the time

device: auto      # auto, cpu, cuda or cuda:N
devices: 1        # GPUs per node, starting at `device`, with one process each
nodes: 1          # more than 1 requires srun or torchrun
threads: null     # CPU threads; null uses all
precision: auto   # auto, 32-true, bf16-mixed or 16-mixed
compile: false    # torch.compile the network and the loss; for long runs on a GPU

data:
  subjects: null          # SUBJECTS.csv, a directory or a glob pattern; subjects are paired at random
  atlas: null             # a moving image to register to every subject, instead of random pairs
  atlas_labels: null      # its label map
  pairs: null             # CASES.csv, instead of subjects
  align: true             # pre-align the images with the affine stage, as at inference
  spacing: null           # in mm, or a list with one value per axis; null uses the median of the images
  orientation: null       # such as RAS; null uses the most frequent one
  intensity_range: null   # [low,high]; null uses one range for CT, and otherwise normalizes per image
  patch: null             # train on random patches of at most this edge length in voxels, or one length per axis
  batch_size: 1           # per device
  both_directions: false  # follow each pair with the swapped pair
  workers: null           # data loader processes; null uses up to 8 on a GPU that does not hold the images, else none
  cache_gb: 4             # size of the image cache; images that do not fit are read again when needed
  val_fraction: null      # of the subjects, to validate on; null uses the split column, else 0.2 of 5 or more with labels
  fold_count: null        # k-fold cross-validation by subject, instead of val_fraction
  fold: null              # the validation fold, from 0; null is 0
  channels: null          # keep this many channels of 4-D or colour files; null trains on their mean
  _target_: null          # a custom LightningDataModule, instead of subjects or pairs
  arguments: null         # its arguments; +data.NAME=VALUE adds one

augment:
  flip: 0.5         # probability of flipping each axis, in both images
  degrees: 0.0      # maximum rotation of the moving image
  translation: 0.0  # its maximum translation, in voxels
  scale: 0.0        # its maximum relative scaling
  deform: 0.0       # its maximum random deformation, in voxels (RMS)
  self_pair: 0.0    # probability of pairing an image with itself, so that only the above deforms it
  strip: 0.0        # probability of zeroing the voxels outside the labels, to simulate skull stripping
  # The rest change only the network's inputs; the loss uses the original intensities.
  synthetic: 0.0    # probability of drawing another contrast from the labels, for one image or for each
  contrast: 0.0     # probability of applying one random intensity curve to both images
  mixed: 0.0        # probability of applying one to only one image, to simulate a multimodal pair
  gamma: 0.0        # each image is raised to a power between exp(-gamma) and exp(gamma)
  bias: 0.0         # maximum standard deviation of the logarithm of a smooth bias field
  blur: 0.0         # maximum Gaussian sigma along each axis, in voxels
  noise: 0.0        # maximum standard deviation of the noise, as a fraction of the intensity range
  transforms: null  # intensity transforms of MONAI or TorchIO: [{_target_:torchio.RandomGhosting}]

loss:            # weights of the terms; the similarity, selected by similarity= or metric=, has weight 1
  diffusion: 1.0
  total_variation: 0.0
  bending: 0.0
  jacobian: 0.0  # penalizes folding
  inverse: 0.0   # inverse consistency; the network then also runs on the swapped pair
  landmarks: 0.0 # above 0, the landmarks of data.pairs supervise the training
  features: 0.0  # pulls a pyramid network's features of the augmented fixed image to those of the original
  dice: 0.0      # above 0, the labels supervise the training
  dice_form: overlap  # or one-hot, as in the paper, whose memory grows with the number of labels
  terms: {}      # additional terms by name: {_target_, weight, mask, takes, and the loss's arguments}

validation:      # on the rows whose split is val; the weights with the best score are kept
  times: 20      # number of validations, evenly spaced over the budget
  pairs: 32      # maximum number of validation pairs
