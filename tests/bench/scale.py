"""A model of 1T parameters: its plans, measured, and its transfers, simulated."""

import statistics

from tools.cluster import finish, start

LAYOUTS = {"experts": "Expert-parallel", "fsdp": "FSDP to TP"}
LAYERS = 61
LAYERS_OF_A_TENTH = 7
RUNS = 5
ON_HOST = ("gpus=0", "workers=48")


def measure_plans(layout):
    """Returns the medians for a tenth of the model and for all of it, which take turns."""
    runs = [
        [finish(start("planner_bench", layout, layers)) for layers in (LAYERS_OF_A_TENTH, LAYERS)]
        for _ in range(RUNS)
    ]
    return [
        {field: statistics.median(run[field] for run in size) for field in size[0]}
        for size in zip(*runs, strict=True)
    ]


def bench_planner(targets):
    for layout, title in LAYOUTS.items():
        tenth, full = measure_plans(layout)
        print(
            f"{title}: one rank's plan for {full['wanted_bytes'] / 1e9:.1f} GB of "
            f"{full['tensors']} tensors, in {full['pieces']} pieces of {full['cuts']} boxes"
        )
        print(
            f"  memory: {full['peak_bytes'] / 2**20:.0f} MiB at the peak, and "
            f"{full['node_bytes'] / 2**20:.0f} MiB cached for a node's eight ranks"
        )
        cold, repeated = full["cold_seconds"], full["repeated_seconds"]
        targets.check("cold, under 1 s", f"{cold:.3f} s", cold < 1)
        targets.check("repeated, under 20 ms", f"{repeated * 1e3:.2f} ms", repeated < 0.02)
        growth = full["tensors"] / tenth["tensors"]
        for what, field in (("time", "cold_seconds"), ("memory", "peak_bytes")):
            ratio = full[field] / tenth[field]
            targets.check(
                f"{what} for {growth:.2f}x the tensors, at most 12x", f"{ratio:.1f}x", ratio <= 12
            )


def describe_step(case, step):
    print(
        f"  {case}: {step['seconds']:.3f} s, or {step['ratio']:.2f}x, of which the commit takes "
        f"{step['commit_seconds']:.3f} s\n    busy: the catalog's control thread "
        f"{step['catalog_seconds']:.3f} s, another node's {step['control_seconds']:.3f} s, "
        f"and one node's engines {step['engine_seconds']:.3f} s"
    )


def bench_busy_gpus(targets):
    step = finish(start("scale_sim", "dense", "turn=2400"))
    gigabytes = step["model_bytes"] / 8 / 1e9
    print(
        f"Qwen3-32B from 8 GPUs to 8, modelled, with 2.4 ms for each wait: {gigabytes:.1f} GB a GPU"
    )
    describe_step("on busy GPUs", step)
    for end in ("holder", "reader"):
        waits = step[f"{end}_gpu_waits"] / gigabytes
        targets.check(f"the {end}'s waits for each GB, at most 8", f"{waits:.1f}", waits <= 8)
    targets.at_most("against 400 Gb/s for each GPU", step["ratio"], 1.25)


def bench_scale(targets):
    for job, title in (LAYOUTS | {"fan-out": "Fan-out to 256 nodes"}).items():
        step = finish(start("scale_sim", job))
        print(
            f"{title}, simulated: {step['tensors']} tensors, {step['model_bytes'] / 1e12:.2f} TB, "
            f"for which the links need {step['link_bound_seconds']:.3f} s"
        )
        describe_step("on GPUs", step)
        ratio = step["ratio"]
        targets.check("against the links, at most 1.25x", f"{ratio:.2f}x", ratio <= 1.25)
        describe_step("in host memory, with 48 workers", finish(start("scale_sim", job, *ON_HOST)))
