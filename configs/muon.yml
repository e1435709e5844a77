# Add to any model's file to train it with Muon.
# Updates are scaled to AdamW's size, so that file's learning rate, decay and schedule carry over.
# A higher learning rate may do better: see docs/guides/sweep.md.
overrides:
  optimizer.type: Muon
  muon_momentum: 0.95
