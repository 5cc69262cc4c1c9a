# @package _global_
optimizer:
  kind: adamw

sizes:
  tiny: {optimizer: {lr: 2.0e-3}}
  small: {optimizer: {lr: 1.0e-3}}
  medium: {optimizer: {lr: 1.0e-3}}
  large: {optimizer: {lr: 7.0e-4}}
