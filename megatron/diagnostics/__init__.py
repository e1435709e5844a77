"""`deepy bench`, `deepy verify` and `deepy doctor`."""
