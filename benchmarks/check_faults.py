"""What `moescope.check` says of each rounding and fault in real Granite, against the healthy model."""

import argparse

import moescope
from moescope.offline.pretrained import load_pretrained
from tests.support.model_faults import KNOWN_FAULTS, NEW_FAULTS, RANK_FAULTS, ROUNDINGS, Damage
from tests.support.models import GRANITE

FAULTS = {
    "known": ROUNDINGS | KNOWN_FAULTS,
    "new": {name: fault for name, (fault, _, _) in NEW_FAULTS.items()},
    "ranks": RANK_FAULTS,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=list(FAULTS), help="any of known, new and ranks")
    parser.add_argument("--dtype", default="float32")
    arguments = parser.parse_args()
    model, tokenizer = load_pretrained(GRANITE, arguments.dtype)
    reference = moescope.check(model, tokenizer)
    print(f"Healthy: {reference.loss:.2f} nats a token.\n")
    print("| Change | Rise in loss | List | Verdict | Layer | Experts |\n|---|---|---|---|---|---|")
    for name, fault in (item for chosen in arguments.sets for item in FAULTS[chosen].items()):
        with Damage(model) as damage:
            fault(damage)
            result = moescope.check(model, tokenizer, reference)
        layer, experts = "" if result.layer is None else result.layer, ", ".join(map(str, sorted(result.experts)))
        figures = f"{result.loss - reference.loss:.2f} | {result.repeated:.0%}"
        print(f"| {name} | {figures} | `{result.verdict}` | {layer} | {experts} |", flush=True)


if __name__ == "__main__":
    main()
