"""Does a saved model load as its library's own loader loads it? Each family's module has cases."""

FAMILIES = {
    "transformers": "zoo.pretrained.transformers_models",
    "diffusers": "zoo.pretrained.diffusers_models",
    "peft": "zoo.pretrained.peft_methods",
}
