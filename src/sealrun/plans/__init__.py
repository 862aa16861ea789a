"""Recipes, and the immutable plans that they become."""
