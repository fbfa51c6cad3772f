"""Which trainer is run on which layout. It imports no trainer, so that collecting is quick."""

from typing import NamedTuple


class Run(NamedTuple):
    trainer: str
    layout: str
    pretrained: bool = False
    mixed: bool = False

    @property
    def is_alone(self):
        return self.layout in ("one", "model_init")

    def __str__(self):
        source = "pretrained" if self.pretrained else "new"
        return f"{self.trainer}-{self.layout}-{source}{'-bf16' if self.mixed else ''}"


def _runs_of(trainer):
    for layout in ("one", "ddp", "fsdp"):
        yield Run(trainer, layout)
        yield Run(trainer, layout, pretrained=True, mixed=layout != "fsdp")
    yield Run(trainer, "fsdp", mixed=True)
    yield Run(trainer, "tp", pretrained=True)  # transformers splits only what it loads.
    if trainer in ("fabric", "lightning"):
        yield Run(trainer, "tp")


RUNS = [
    *(
        run
        for name in ("accelerate", "transformers", "fabric", "lightning")
        for run in _runs_of(name)
    ),
    Run("transformers", "model_init"),
]

# The checks in edges.py, by the number of processes that they need.
EDGES = {
    1: [
        "other_models_are_left_to_the_trainer",
        "a_reference_model_is_filled_for_evaluation",
        "it_combines_with_another_trainer",
        "a_model_built_in_configure_model",
        "lightning_resumes_a_deferred_module",
        "lightnings_fsdp1_is_refused",
        "fabrics_wrapper_changes_no_name",
    ],
    2: [
        "accelerates_fsdp1_is_refused",
        "an_accelerate_that_mixes_up_parameters_is_noticed",
        "accelerate_upcasts_a_bfloat16_model",
        "fabric_keeps_an_embeddings_recipe",
        "lightnings_own_fabric_draws_a_warning",
        "pytorchs_own_loader_points_to_ours",
    ],
}
