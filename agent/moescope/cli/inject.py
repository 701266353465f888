"""`moescope inject`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from moescope.errors import MoescopeError, printable

Gpu = Literal["engine", "none", "env", "claim"]


def command(
    manifest: Annotated[Path, typer.Option("--filename", "-f", help="Kubernetes YAML or JSON; - is standard input.")],
    image: Annotated[str | None, typer.Option(help="The moescope image, with its tag.")] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Undo an earlier injection.")] = False,
    steering: Annotated[bool, typer.Option("--steering", help="Let `rebalance` change the engine's router.")] = False,
    gpu: Annotated[Gpu, typer.Option(help="Who reads the GPUs, as the chart's gpu.visibility.")] = "engine",
    pull_secret: Annotated[list[str] | None, typer.Option(help="A pull secret for the image. Can be repeated.")] = None,
    release: Annotated[str, typer.Option(help="The Helm release whose settings and token are mounted.")] = "moescope",
    token_secret: Annotated[str | None, typer.Option(help="Your own Secret, with the key `token`.")] = None,
    scrape_annotations: Annotated[
        bool, typer.Option("--scrape-annotations", help="Add prometheus.io annotations, in place of a PodMonitor.")
    ] = False,
    peers: Annotated[bool, typer.Option(help="Look for peers through the release's Service.")] = True,
    istio: Annotated[
        bool | None, typer.Option(help="Take the agent's port out of Istio's mesh. By default, if the pod shows Istio.")
    ] = None,
    openshift: Annotated[bool, typer.Option("--openshift", help="Let the cluster choose the sidecar's user.")] = False,
    state_claim: Annotated[str | None, typer.Option(help="A PersistentVolumeClaim for the agent's state.")] = None,
    files: Annotated[
        str | None, typer.Option(metavar="CONFIGMAP", help="Files for /etc/moescope-files, such as a reference check.")
    ] = None,
) -> None:
    """Print a manifest with the agent and the hook added to its pods, as the chart's webhook would add them."""
    from moescope.formats.recording import blaming
    from moescope.kube.manifests import MAX_CHARACTERS, rewrite
    from moescope.kube.sidecar import Options

    options = None
    if not remove:
        if not image or image.split() != [image]:
            raise MoescopeError("name the moescope image with --image, as in registry.example.com/moescope:0.2.0")
        prefix = release if "moescope" in release else f"{release}-moescope"  # as the chart names things
        options = Options(
            image,
            pull_secrets=tuple(pull_secret or ()),
            config_map=f"{prefix}-settings",
            token_secret=token_secret or f"{prefix}-token",
            steering=steering,
            gpu=gpu,
            scrape_annotations=scrape_annotations,
            peers_service=f"{prefix}-peers" if peers else None,
            istio=istio,
            user=None if openshift else Options.user,
            state_volume={"persistentVolumeClaim": {"claimName": state_claim}} if state_claim else None,
            files_volume={"configMap": {"name": files}} if files else None,
        )
    with blaming(manifest), sys.stdin if str(manifest) == "-" else manifest.open(encoding="utf-8-sig") as file:
        text = file.read(MAX_CHARACTERS + 1)
    changed, notes = rewrite(text, options)
    if options and peers:
        notes.append(
            f"peers need the Service {options.peers_service} and the Secret {options.token_secret} in the pod's "
            "namespace; without the webhook, list it in the chart's `namespaces`"
        )
    for note in notes:
        print(f"note: {printable(note)}", file=sys.stderr)
    sys.stdout.write(changed)
