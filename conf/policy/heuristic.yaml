name: heuristic
