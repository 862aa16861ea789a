"""Ways to attend under a tree's mask. Each is made once for a pass, and serves all layers that have its window."""
