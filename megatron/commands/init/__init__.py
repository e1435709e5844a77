"""`deepy init`: a starting config for a model size, a corpus and the local hardware."""
