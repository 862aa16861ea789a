"""Episodes: a model calls tools, reads their results and goes on."""
