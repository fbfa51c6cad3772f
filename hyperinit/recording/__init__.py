"""Recording: the rules by which a model's code becomes a recipe for each tensor."""
