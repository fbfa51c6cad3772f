"""Recipes: lazy tensors that can produce any box of themselves."""
