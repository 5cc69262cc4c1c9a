kind: adamw
lr: 1.0e-3
