# Add to any model's file to train it with Muon.
# Updates are scaled to AdamW's size, so that file's learning rate, decay and schedule carry over.
# A higher rate may do better: see docs/reference/performance.md.
overrides:
  optimizer.type: Muon
  muon_momentum: 0.95
