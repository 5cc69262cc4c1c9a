# What every run starts from. docs/settings.md lists all the settings, and what `auto` means.
defaults:
  - _self_
  - data: demo
  - encoder: conformer
  - model: ctc
  - tokenizer: auto
  - optimizer: muon
  - recipe: ???

size: auto
batch:
  seconds: auto
trainer:
  max_steps: auto
