"""AWS's compiler, which deepy only looks for."""
