# Muon for the hidden matrices, AdamW for the rest.
kind: muon
lr: 3.0e-3
