"""Runs in the DeepSpeed rig: `python deepspeed_runs.py NAME DIR` prints what DeepSpeed and the hook saw, as JSON."""

import json
import math
import os
import sys
import time

import deepspeed
import torch
from deepspeed.moe.layer import MoE
from deepspeed.moe.sharded_moe import TopKGate
from torch import nn

import moescope
from moescope.exchange.folder import Folder
from moescope.exchange.frames import read_frame
from moescope.exchange.tuning import Schedule, write_schedule
from moescope.routing.tuning import Tuning

WIDTH = 16


class Net(nn.Module):
    """Notes DeepSpeed's own account: the routes chosen, and the rows that really reach an expert."""

    def __init__(self, experts=(8, 8), **options):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(64, WIDTH)
        self.layers = nn.ModuleList(MoE(WIDTH, nn.Linear(WIDTH, WIDTH), n, min_capacity=1, **options) for n in experts)
        self.chosen, self.served = [torch.zeros(n, dtype=torch.long) for n in experts], [0] * len(experts)
        for row, layer in enumerate(self.layers):
            layer.deepspeed_moe.experts.register_forward_pre_hook(lambda _, args, row=row: self.serve(row, args[0]))
        self.eval()

    def serve(self, row, rows):
        self.served[row] += int(rows.any(-1).sum())  # An empty seat is all zeros.

    def forward(self, ids, used=None):
        hidden = self.embed(ids) + 1  # The offset favours some experts.
        for row, layer in enumerate(self.layers):
            output, _, counts = layer(hidden, used)
            self.chosen[row] += counts
            hidden = hidden + output
        return hidden

    def account(self):
        return {"chosen": [counts.tolist() for counts in self.chosen], "served": self.served}


def run(model, seed=0, **options):
    torch.manual_seed(seed)
    with torch.no_grad():
        return [model(torch.randint(64, shape), **options) for shape in ((4, 50), (32, 1))]


def state(handle):
    handle.flush()
    recorder = handle.hook.recorder
    return read_frame(recorder.folder.state(recorder.instance))  # The rig lacks the agent's libraries, as engines do.


def seen(handle):
    header, totals = state(handle)
    known = {"reports": header["reports"], "parameters": header["identity"]["model"]["parameters"]}
    return {name: values.tolist() for name, values in totals.items()} | known


def steer(handle, model, tuning):
    recorder, name = handle.hook.recorder, str(time.monotonic())
    recorder.folder.create_for_agent()
    path = recorder.folder.schedule(recorder.reports.steering.address)
    write_schedule(path, Schedule(name, ((tuning, math.inf),)))
    while recorder.reports.steering.orders != name:
        run(model)
    return seen(handle)["reports"]


def alone(root):
    results = {}
    for top_k in (1, 2, 4):
        for factor in (1.0, 1.5, 2.0):
            model = Net((16, 16), k=top_k, eval_capacity_factor=factor)
            with moescope.attach(model, root) as handle:
                watched = run(model)
                result = results[f"{top_k} {factor}"] = seen(handle) | model.account()
            result["served"] = list(model.served)
            result["identical"] = all(map(torch.equal, watched, run(model)))

    model = Net(k=1)
    with moescope.attach(model, root) as handle, torch.no_grad():
        model(torch.randint(64, (2, 20)), (torch.arange(40) < 25).long())
        results["padded"] = seen(handle) | model.account()

    gate, hidden = (
        TopKGate(WIDTH, 8, k=2, min_capacity=1, top2_2nd_expert_sampling=False).eval(),
        torch.randn(64, WIDTH),
    )
    with moescope.attach(gate, root) as handle, torch.no_grad():
        dispatched = int(gate(hidden + 1)[2].sum())
        entropy = torch.distributions.Categorical(logits=gate.wg(hidden + 1)).entropy().mean()
        for _ in range(3):
            gate(hidden + 1)
        results["dense"] = seen(handle) | {"served": 4 * dispatched, "mean_entropy": float(entropy)}

    model = Net((8, 8, 16), k=1)
    with moescope.attach(model, root) as handle:
        run(model)
        results["pyramid"] = seen(handle)

    model = Net(k=2)
    before, steps = run(model), []
    with moescope.attach(model, root) as handle:
        for tuning in (Tuning(capacity_factor=8.0), Tuning()):
            reports, earlier = steer(handle, model, tuning), state(handle)[1]["dropped"].sum()
            same = all(map(torch.equal, before, run(model)))
            dropped = state(handle)[1]["dropped"].sum() - earlier
            steps.append({"factor": reports["capacity_factor"], "dropped": dropped, "same": same})
        steer(handle, model, Tuning(capacity_factor=8.0))
    results["capacity"] = {"steps": steps, "detached": all(map(torch.equal, before, run(model)))}
    return results


def spread(root):
    """One of two ranks, which exchange tokens."""
    deepspeed.ops.__compatible_ops__.clear()  # Or it compiles its own all-reduce, which takes a minute.
    deepspeed.init_distributed("gloo")
    model = Net(k=2, ep_size=2)
    for layer in model.layers:
        layer.set_deepspeed_parallelism()
    with moescope.attach(model, root) as handle:
        run(model, int(os.environ["RANK"]))
        return seen(handle) | model.account()


def unchanged(root):
    """A program that knows nothing of moescope."""
    model = Net(k=2)
    run(model)
    return model.account() | {"unwrapped": nn.Module.__call__ is nn.Module._wrapped_call_impl}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](Folder.at(sys.argv[2]).root)))
