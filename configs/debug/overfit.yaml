# @package _global_
# Fits ten clips, with no augmentation, and scores the same ten.
debug: overfit
augment: {speeds: [1.0], noise: null, reverb: null}
data: {weights: null}
batch: {seconds: 20}
trainer: {max_steps: 300, max_epochs: null}
