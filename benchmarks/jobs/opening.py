"""Opening and planning, where tensors, files or ranks are many."""

from dataclasses import replace

from benchmarks.measure import MIB, Contender
from benchmarks.targets import Job, Target, overhead, pair, speed, time


def agreeing(figure, claim):
    return Target(claim, lambda f: len({each[figure] for each in f.values()}) - 1, at_most=0)


JOBS = {
    "shapes": Job(
        "The shapes of 92,000 tensors in 160 files",
        pair("opening.shapes", {"hyperinit": "ours", "safe_open": "safetensors"}),
        (time("safe_open", 2), agreeing("tensors", "contenders that count other tensors")),
        prepare="deepseek_files.save",
    ),
    "ranks": Job(
        "Load one rank of 256 from torch.distributed.checkpoint",
        [
            Contender("hyperinit", "many_ranks.ours"),
            Contender("read_metadata alone", "many_ranks.read_metadata"),
        ],
        (time("read_metadata alone", 1),),
        prepare="many_ranks.save",
    ),
    "qwen": Job(
        "Load one rank of 8 of a Qwen3-MoE",
        [
            Contender("hyperinit, from_pretrained", "pretrained_experts.qwen", ("ours",)),
            Contender("hyperinit, load", "pretrained_experts.qwen", ("ours_with_load",)),
            Contender("transformers", "pretrained_experts.qwen", ("transformers",)),
        ],
        (
            speed("transformers", 3, "hyperinit, from_pretrained"),
            speed("transformers", 3, "hyperinit, load"),
            agreeing("checksum", "contenders that end with other shards"),
        ),
        prepare="pretrained_experts.save_qwen",
    ),
    "deepseek": Job(
        "Load one rank of 256 of DeepSeek-V3, from sparse files",
        pair("pretrained_experts.deepseek", {"planning": True, "to the last byte": False}),
        (
            Target("planning: seconds", lambda f: f["planning"]["seconds"], at_most=5),
            Target("planning: peak, MiB", lambda f: f["planning"]["peak"] / MIB, at_most=512),
            replace(overhead("to the last byte"), at_most=512),
        ),
        prepare="deepseek_files.save",
    ),
}
