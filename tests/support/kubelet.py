"""Runs a Pod's containers as local processes, with the commands, variables, mounts and users that the Pod states.

Each gets mount and process namespaces of its own and an otherwise empty root. They share the machine's network, and
nothing enforces resource limits or volume sizes. The peers' Service resolves to this machine's loopback address.
"""

import base64
import contextlib
import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

import pytest

import moescope
import moescope_rebalance

_SYSTEM = ("/bin", "/lib", "/lib64", "/sbin", "/usr", "/etc/alternatives", "/etc/ld.so.cache")
_ISOLATED = ["unshare", "--mount", "--pid", "--fork", "--kill-child"]
_PATH = f"{sys.prefix}/bin:/usr/bin:/bin"
_SOURCES = [Path(package.__file__).parent for package in (moescope, moescope_rebalance)]


@dataclass
class Image:
    """Paths of this machine that a container sees, folders among them that it sees empty, and its variables."""

    paths: list
    env: dict
    hidden: list = field(default_factory=list)


def moescope_image():
    checkout = os.pathsep.join(str(source.parent) for source in _SOURCES)
    return Image([sys.base_prefix, sys.prefix, *_SOURCES], {"PATH": _PATH, "PYTHONPATH": checkout})


def image_without_moescope():
    installed = [*_SOURCES, *(file.locate().parent for file in metadata.files("moescope") if file.name == "METADATA")]
    hidden = [path for path in installed if path.is_relative_to(sys.prefix)]
    return Image([sys.base_prefix, sys.prefix], {"PATH": _PATH, "OMP_NUM_THREADS": "1"}, hidden)


class Kubelet(contextlib.ExitStack):
    def __init__(self, cluster, pod, home, engine_image):
        super().__init__()
        if os.getuid() or subprocess.run([*_ISOLATED, "--mount-proc", "true"], capture_output=True).returncode:
            pytest.skip("running containers as other users takes root and mount namespaces")
        self._cluster, self._pod, self._home, self._engine_image = cluster, pod, home, engine_image
        self._containers = {c["name"]: c for c in pod["spec"].get("initContainers", []) + pod["spec"]["containers"]}
        self.processes = {}
        (home / "root").mkdir(parents=True)
        (home / "hosts").write_text(f"127.0.0.1 localhost moescope-peers.{pod['metadata'].get('namespace')}.svc\n")
        for volume in pod["spec"].get("volumes", ()):
            self.volume(volume["name"]).mkdir()
            self.volume(volume["name"]).chmod(0o777)

    def volume(self, name):
        return self._home / name

    def start(self):
        self.sync()
        for name, container in self._containers.items():
            if container not in self._pod["spec"]["containers"] and "restartPolicy" not in container:
                subprocess.run(self._command(name), check=True)
            else:
                self.processes[name] = self.enter_context(subprocess.Popen(self._command(name)))
                self.callback(self.processes[name].kill)

    def exec(self, name, *command):
        return subprocess.run(self._command(name, command), capture_output=True, text=True, timeout=120)

    def sync(self):
        """Brings projected volumes up to date, as the kubelet does every minute or so."""
        namespace = self._pod["metadata"].get("namespace")
        for volume in self._pod["spec"].get("volumes", ()):
            if "projected" not in volume:
                continue
            files = {}
            for ((kind, source),) in map(dict.items, volume["projected"]["sources"]):
                found = self._cluster.get(namespace, kind, source["name"])
                assert found or source.get("optional"), f"the pod cannot start without {source['name']}"
                data = (found or {}).get("data", {})
                paths = {item["key"]: item["path"] for item in source.get("items", ())} or {key: key for key in data}
                decode = base64.b64decode if kind == "secret" else str.encode
                files |= {path: decode(data[key]) for key, path in paths.items() if key in data}
            folder = self.volume(volume["name"])
            for name, content in files.items():
                (folder / "draft").write_bytes(content)
                (folder / "draft").replace(folder / name)
            for path in folder.iterdir():
                if path.name not in files:
                    path.unlink()

    def _environment(self, container):
        env = {}
        for entry in container.get("env", ()):
            source = entry.get("valueFrom", {})
            if "fieldRef" in source:
                value = self._pod["metadata"][source["fieldRef"]["fieldPath"].removeprefix("metadata.")]
            elif "resourceFieldRef" in source:
                value = str(int(container["resources"]["limits"]["memory"].removesuffix("Mi")) << 20)
            else:
                value = re.sub(r"\$\((\w+)\)", lambda found: env.get(found[1], found[0]), entry.get("value", ""))
            env[entry["name"]] = value
        return env

    def _command(self, name, command=None):
        container, root = self._containers[name], self._home / "root"
        image = moescope_image() if name.startswith("moescope") else self._engine_image
        security = self._pod["spec"].get("securityContext", {}) | container["securityContext"]
        steps = [["mount", "-t", "tmpfs", "-omode=755", "root", root]]

        def bind(source, target, read_only):
            target = f"{root}{target}"
            steps.append(["mkdir", "-p", target] if Path(source).is_dir() else ["install", "-D", "/dev/null", target])
            steps.append(["mount", "--rbind", source, target])
            if read_only:
                steps.append(["mount", "-oremount,bind,ro", target])

        for path in (*_SYSTEM, *image.paths):
            if Path(path).exists():
                bind(path, path, True)
        bind(self._home / "hosts", "/etc/hosts", True)
        bind("/dev", "/dev", False)
        bind("/sys", "/sys", False)
        steps.append(["mkdir", "-p", root / "proc", root / "tmp"])
        steps.append(["mount", "-t", "proc", "proc", root / "proc"])
        steps += [["mount", "-t", "tmpfs", "empty", f"{root}{path}"] for path in ("/dev/shm", *image.hidden)]
        for mount in container.get("volumeMounts", ()):
            bind(self.volume(mount["name"]), mount["mountPath"], mount.get("readOnly"))
        if not security.get("readOnlyRootFilesystem"):
            steps.append(["chmod", "1777", root / "tmp"])
        user = [f"--reuid={security['runAsUser']}", f"--regid={security.get('runAsGroup', 0)}", "--pdeathsig=KILL"]
        user.append(f"--groups={security['fsGroup']}" if "fsGroup" in security else "--clear-groups")
        env = [f"{key}={value}" for key, value in (image.env | self._environment(container)).items()]
        command = command or container["command"] + container.get("args", [])
        steps.append(["exec", "chroot", root, "setpriv", *user, "env", "-i", *env, *command])
        return [*_ISOLATED, "sh", "-c", " && ".join(shlex.join(map(str, step)) for step in steps)]
