import base64
import copy
import json
import subprocess
from dataclasses import replace

import pytest
import yaml

from moescope.errors import MoescopeError
from moescope.kube.injection import inject, remove
from moescope.kube.manifests import rewrite
from moescope.kube.sidecar import Options
from moescope.kube.webhook import review
from tests.support.agent import MOESCOPE
from tests.support.kube import deployment

OPTIONS = Options("registry.example.com/moescope:1", pull_secrets=("ours",), steering=True, scrape_annotations=True)
HOOK = "/opt/moescope-hook/site"
FROM_MAP = {"configMapKeyRef": {"name": "paths", "key": "python"}}
GROUP = {"fieldRef": {"fieldPath": "metadata.labels['leaderworkerset.sigs.k8s.io/group-key']"}}
INBOUND, OUTBOUND = (f"traffic.sidecar.istio.io/exclude{way}boundPorts" for way in ("In", "Out"))
DEFAULT_CONTAINER = "kubectl.kubernetes.io/default-container"

FROM_SECRET = {"secretKeyRef": {"name": "vllm", "key": "api-key"}}
OPTIONAL_SECRET = {"secretKeyRef": {"name": "vllm", "key": "api-key", "optional": True}}


def pod(spec=None, **options):
    template = deployment(**options)["spec"]["template"]
    template["spec"] |= spec or {}
    return template


def named(*names):
    return [{"name": name} for name in names]


def env(container):
    return {entry["name"]: entry.get("value", entry.get("valueFrom")) for entry in container["env"]}


@pytest.mark.parametrize(
    ("original", "expected"),
    [
        (pod(), {"PYTHONPATH": HOOK, "VLLM_PLUGINS": None, "MOESCOPE_STEERING": "1", "MOESCOPE_READ_GPUS": "1"}),
        (pod(env=[{"name": "PYTHONPATH", "value": "/a:/b"}]), {"PYTHONPATH": f"/a:/b:{HOOK}"}),
        (pod(env=[{"name": "PYTHONPATH", "value": ""}]), {"PYTHONPATH": HOOK}),
        (
            pod(env=[{"name": "PYTHONPATH", "valueFrom": FROM_MAP}]),
            {"BEFORE_MOESCOPE_PYTHONPATH": FROM_MAP, "PYTHONPATH": f"$(BEFORE_MOESCOPE_PYTHONPATH):{HOOK}"},
        ),
        (pod(envFrom=[{"configMapRef": {"name": "all"}}]), {"PYTHONPATH": f"$(PYTHONPATH):{HOOK}"}),
        (pod(annotations={"moescope.io/pythonpath": "/image"}), {"PYTHONPATH": f"/image:{HOOK}"}),
        (pod(env=[{"name": "VLLM_PLUGINS", "value": "lora"}]), {"VLLM_PLUGINS": "lora,moescope"}),
        (pod(env=[{"name": "VLLM_PLUGINS", "value": "moescope"}]), {"VLLM_PLUGINS": "moescope"}),
        (pod(annotations={"moescope.io/sglang-plugins": "x"}), {"SGLANG_PLUGINS": "x,moescope"}),
        (pod(annotations={"moescope.io/steering": "false"}), {"MOESCOPE_STEERING": None}),
        (pod(env=[{"name": "MOESCOPE_ENGINE", "value": "mine"}]), {"MOESCOPE_ENGINE": "mine"}),
        (pod(labels={"leaderworkerset.sigs.k8s.io/group-key": "abc"}), {"MOESCOPE_ENGINE": GROUP}),
        (pod(labels={"leaderworkerset.sigs.k8s.io/name": "set"}), {"MOESCOPE_ENGINE": GROUP}),
        (pod(labels={"istio.io/rev": "stable"}, annotations={INBOUND: "8000"}), {}),
        (pod({"imagePullSecrets": [{"name": "ours"}], "initContainers": [{"name": "download"}]}), {}),
    ],
)
def test_injection_extends_the_engines_variables_is_idempotent_and_can_be_undone(original, expected):
    untouched = copy.deepcopy(original)
    injected, _ = inject(original, OPTIONS)
    found = env(injected["spec"]["containers"][0])
    assert {name: found.get(name) for name in expected} == expected
    assert inject(injected, OPTIONS)[0] == injected
    assert remove(injected) == original == untouched


def test_removal_keeps_what_was_added_to_a_list_since():
    injected, _ = inject(pod(env=[{"name": "PYTHONPATH", "value": "/a"}]), OPTIONS)
    injected["spec"]["containers"][0]["env"][0]["value"] += ":/later"
    assert env(remove(injected)["spec"]["containers"][0]) == {"PYTHONPATH": "/a:/later"}


def test_injection_says_what_it_cannot_see():
    assert "moescope.io/pythonpath" in inject(pod(), OPTIONS)[1][0]
    scripted = pod(command=["sh", "-c", "PYTHONPATH=/x vllm serve"], env=[{"name": "PYTHONPATH", "value": "/a"}])
    assert "command sets PYTHONPATH" in inject(scripted, OPTIONS)[1][0]


def test_nothing_that_is_added_can_hold_the_pod_back():
    original = pod({"imagePullSecrets": [{"name": "theirs"}]})
    spec = inject(original, OPTIONS)[0]["spec"]
    assert [container.get("restartPolicy") for container in spec["initContainers"]] == [None, "Always"]
    for container in spec["initContainers"]:
        assert not [key for key in container if key.endswith("Probe")]
        assert container["resources"]["requests"] == container["resources"]["limits"]
        assert "KeyRef" not in json.dumps(container)
    for volume in spec["volumes"][1:]:
        if "projected" in volume:
            assert all(source["optional"] for entry in volume["projected"]["sources"] for source in entry.values())
        else:
            assert volume["emptyDir"].keys() == {"medium", "sizeLimit"}
    assert spec["securityContext"] == original["spec"]["securityContext"]
    assert spec["imagePullSecrets"] == [{"name": "theirs"}, {"name": "ours"}]
    assert "moescope-settings" not in [mount["name"] for mount in spec["containers"][0]["volumeMounts"]]


def test_a_pods_own_budget_user_and_scrape_annotations_are_respected():
    spec = {"resources": {"limits": {"cpu": "8"}}, "securityContext": {"runAsUser": 0}}
    injected, notes = inject(pod(spec, annotations={"prometheus.io/port": "8000"}), replace(OPTIONS, user=None))
    for container in injected["spec"]["initContainers"]:
        assert "resources" not in container
        assert "runAsNonRoot" not in container["securityContext"]
    assert injected["metadata"]["annotations"]["prometheus.io/port"] == "8000"
    assert "prometheus.io" in notes[-1]


def test_gpus_are_shown_to_the_sidecar_only_on_request():
    original = pod(resources={"claims": [{"name": "gpus"}]})
    specs = [inject(original, replace(OPTIONS, gpu=gpu))[0]["spec"] for gpu in ("engine", "env", "claim")]
    assert ["MOESCOPE_READ_GPUS" in env(spec["containers"][0]) for spec in specs] == [True, False, False]
    default, by_env, by_claim = (spec["initContainers"][1] for spec in specs)
    assert "NVIDIA_VISIBLE_DEVICES" not in env(default)
    assert env(by_env)["NVIDIA_DRIVER_CAPABILITIES"] == "utility"
    assert by_claim["resources"]["claims"] == [{"name": "gpus"}]


@pytest.mark.parametrize(
    ("original", "expected", "noted"),
    [
        (pod(), {}, False),
        (pod(env=[{"name": "VLLM_API_KEY", "value": "s3cret"}]), {"VLLM_API_KEY": "s3cret"}, False),
        (pod(env=[{"name": "VLLM_API_KEY", "valueFrom": FROM_SECRET}]), {"VLLM_API_KEY": OPTIONAL_SECRET}, False),
        (pod(env=[{"name": "VLLM_API_KEY", "value": "$(OTHER)"}]), {}, True),
        (pod(args=["--api-key", "s3cret"]), {}, True),
        (
            pod(args=["--api-key", "s3cret"], annotations={"moescope.io/api-key-secret": "vllm/api-key"}),
            {"MOESCOPE_CHECK__API_KEY": OPTIONAL_SECRET},
            False,
        ),
    ],
)
def test_the_engines_api_key_goes_to_the_sidecars_variables_and_nowhere_else(original, expected, noted):
    untouched = copy.deepcopy(original)
    injected, notes = inject(original, OPTIONS)
    prepare, agent = injected["spec"]["initContainers"]
    assert {name: value for name, value in env(agent).items() if "API_KEY" in name} == expected
    assert any("moescope.io/api-key-secret" in note for note in notes) == noted
    assert "s3cret" not in json.dumps([prepare, injected["metadata"], notes])
    assert inject(injected, OPTIONS)[0] == injected
    assert remove(injected) == original == untouched


@pytest.mark.parametrize(
    ("containers", "annotations"),
    [
        (named("istio-proxy", "it"), {DEFAULT_CONTAINER: "it"}),
        (named("other", "it"), {DEFAULT_CONTAINER: "it"}),
        (
            [*named("other"), {"name": "it", "resources": {"limits": {"nvidia.com/gpu": 8}}}],
            {DEFAULT_CONTAINER: "other"},
        ),
        (named("agent", "queue-proxy", "kserve-container"), {}),
    ],
)
def test_the_engine_is_told_from_proxies_and_helpers(containers, annotations):
    injected, _ = inject(pod({"containers": containers}, annotations=annotations), OPTIONS)
    assert [each["name"] for each in injected["spec"]["containers"] if "env" in each] == [containers[-1]["name"]]


def test_under_istio_the_agents_port_leaves_the_mesh():
    def excluded(original, istio):
        injected, notes = inject(original, replace(OPTIONS, istio=istio))
        return *map(injected["metadata"]["annotations"].get, (INBOUND, OUTBOUND)), "added first" in str(notes)

    meshed = pod({"containers": named("vllm", "istio-proxy")})
    assert excluded(pod(annotations={INBOUND: "80, 81"}), True) == ("80,81,9663", "9663", False)
    assert excluded(meshed, None) == ("9663", "9663", True)
    assert excluded(meshed, False) == excluded(pod(), None) == (None, None, False)


def test_a_seccomp_profile_is_set_only_in_a_pod_that_has_one():
    def has_profile(original):
        return {
            "seccompProfile" in c["securityContext"] for c in inject(original, OPTIONS)[0]["spec"]["initContainers"]
        }

    own = {"seccompProfile": {"type": "RuntimeDefault"}}
    assert has_profile(pod()) == has_profile(pod({"securityContext": {}}, securityContext=own)) == {True}
    assert has_profile(pod({"securityContext": {}})) == {False}


def test_the_agent_starts_before_the_pods_download_with_its_peers_state_and_files():
    claim = {"persistentVolumeClaim": {"claimName": "kept"}}
    options = replace(OPTIONS, state_volume=claim, files_volume={"configMap": {"name": "checks"}})
    original = pod({"initContainers": named("download")}, annotations={"moescope.io/port": "9700"})
    injected, _ = inject(original, options)
    _, agent, download = injected["spec"]["initContainers"]
    assert download["name"] == "download"
    assert env(agent)["MOESCOPE_PEERS"] == "moescope-peers.$(SIDECAR_NAMESPACE).svc:9700"
    volumes = {volume["name"]: volume for volume in injected["spec"]["volumes"]}
    mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in agent["volumeMounts"]}
    assert mounted[env(agent)["MOESCOPE_STATE_DIR"]].items() > claim.items()
    assert mounted["/etc/moescope-files"]["configMap"] == {"name": "checks", "optional": True}
    assert remove(injected) == original


def test_the_templates_of_a_leader_worker_set_share_their_groups_engine():
    templates = {"leaderTemplate": pod(), "workerTemplate": pod()}
    group = {"kind": "LeaderWorkerSet", "metadata": {"name": "a"}, "spec": {"leaderWorkerTemplate": templates}}
    first, second = yaml.safe_load_all(rewrite(yaml.safe_dump_all([group, deployment()]), OPTIONS)[0])
    pods = *first["spec"]["leaderWorkerTemplate"].values(), second["spec"]["template"]
    assert [env(each["spec"]["containers"][0])["MOESCOPE_ENGINE"] == GROUP for each in pods] == [True, True, False]
    templates["leaderTemplate"]["metadata"]["labels"]["moescope.io/inject"] = "true"
    with pytest.raises(MoescopeError, match="label both templates"):
        rewrite(yaml.safe_dump(group), OPTIONS)


@pytest.mark.parametrize(
    ("group", "kind", "spec", "way"),
    [
        ("serving.kserve.io", "ServingRuntime", {"containers": named("a")}, "spec.predictor.labels"),
        ("serving.kserve.io", "InferenceService", {"predictor": {"model": {}}}, "spec.predictor.labels"),
        ("serving.knative.dev", "Service", {"template": pod()}, "spec.template.metadata.labels"),
        ("example.com", "Model", {"containers": named("a")}, "the pods that it makes"),
    ],
)
def test_a_type_that_would_drop_the_sidecar_is_refused_with_the_way_to_do_it(group, kind, spec, way):
    resource = {"apiVersion": f"{group}/v1", "kind": kind, "metadata": {"name": "a"}, "spec": spec}
    with pytest.raises(MoescopeError, match=f"{kind}/a: .*webhook.*{way}"):
        rewrite(yaml.safe_dump_all([deployment("redis"), resource]), OPTIONS)
    text, _ = rewrite(yaml.safe_dump_all([deployment(labels={"moescope.io/inject": "true"}), resource]), OPTIONS)
    assert list(yaml.safe_load_all(text))[1] == resource


def test_an_annotation_names_the_engine_among_several_containers():
    original = pod(annotations={"moescope.io/container": "vllm"})
    original["spec"]["containers"].insert(0, {"name": "proxy"})
    proxy, engine = inject(original, OPTIONS)[0]["spec"]["containers"]
    assert proxy == {"name": "proxy"}
    assert "MOESCOPE_DIR" in env(engine)


@pytest.mark.parametrize(
    ("original", "cause"),
    [
        (pod({"containers": [{"name": "a"}, {"name": "b"}]}), "moescope.io/container .* a, b"),
        (pod(annotations={"moescope.io/container": "typo"}), "one of: vllm"),
        (
            pod({"containers": named("nginx", "b", "istio-proxy")}, annotations={DEFAULT_CONTAINER: "nginx"}),
            "nginx, b$",
        ),
        (pod({"hostNetwork": True}), "hostNetwork"),
        (pod(ports=[{"containerPort": 9663}]), "already uses port 9663"),
        (pod(annotations={"moescope.io/port": "80"}), "1024 to 65535"),
        (pod(annotations={"moescope.io/variant": "../x"}), "variants"),
        (pod(annotations={"moescope.io/api-key-secret": "vllm"}), "SECRET/KEY"),
        (pod(annotations={"moescope.io/api-key-secret": "Vllm/key"}), "SECRET/KEY"),
        (pod(annotations={"moescope.io/api-key-secret": "vllm/..key"}), "SECRET/KEY"),
        (pod({"volumes": [{"name": "moescope-hook"}]}), "rename it"),
        (pod(volumeMounts=[{"name": "x", "mountPath": "/opt", "readOnly": True}]), "in the way"),
        (pod(env=[{"name": "MOESCOPE_DIR", "value": "/x"}]), "MOESCOPE_DIR"),
    ],
)
def test_a_pod_that_injection_could_break_is_refused_and_admitted_untouched(original, cause):
    with pytest.raises(MoescopeError, match=cause):
        inject(original, OPTIONS)
    original["metadata"]["labels"]["moescope.io/inject"] = "true"
    response = review({"uid": "1", "object": original}, OPTIONS)
    assert response["allowed"] and "patch" not in response
    assert "not injected" in response["warnings"][0]


def test_the_webhook_patches_exactly_what_inject_does_and_only_once():
    original = pod(labels={"moescope.io/inject": "true"})
    patched = copy.deepcopy(original)
    for change in json.loads(base64.b64decode(review({"uid": "1", "object": original}, OPTIONS)["patch"])):
        _, part, key = change["path"].split("/")
        patched[part][key] = change["value"]
    assert patched == inject(original, OPTIONS)[0]
    for unwanted in (patched, pod(), None):
        assert "patch" not in review({"uid": "1", "object": unwanted}, OPTIONS)


def test_in_a_file_only_labelled_templates_are_injected_if_there_are_any():
    service = {"kind": "Service", "metadata": {"name": "vllm"}}
    engine = deployment(labels={"moescope.io/inject": "true"})
    documents = [service, {"kind": "List", "items": [deployment("redis"), engine]}]
    text, notes = rewrite(yaml.safe_dump_all(documents), OPTIONS)
    first, second = yaml.safe_load_all(text)
    assert first == service
    assert ["initContainers" in item["spec"]["template"]["spec"] for item in second["items"]] == [False, True]
    assert notes[0].startswith("Deployment/vllm: ")


def test_text_stays_text_for_kubectl_and_aliases_are_not_shared():
    text = """
    kind: Pod
    metadata: {annotations: {moescope.io/container: a, day: 2026-01-02, time: 12:30, answer: "y", rate: "1e3", sign: =}}
    spec:
      containers: [{name: a, env: &env [{name: PYTHONPATH, value: /x}]}, {name: b, env: *env}]
    """
    changed, _ = rewrite(text, OPTIONS)
    for line in ("day: '2026-01-02'", "time: '12:30'", "answer: 'y'", "rate: '1e3'", "sign: '='"):
        assert line in changed
    assert env(yaml.safe_load(changed)["spec"]["containers"][1]) == {"PYTHONPATH": "/x"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no pod"),
        ("a: [", "not valid YAML"),
        ("a: &a [*a]", "not valid YAML"),
        ("- " * 100_000, "nest"),
        ("spec: {containers: [1]}", "not a valid pod"),
        ("{metadata: 1, spec: {containers: []}}", "invalid metadata"),
        ("{metadata: {labels: {moescope.io/inject: 'false'}}, spec: {containers: []}}", "opts out"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(30)), "expands"),
    ],
    ids=lambda value: value[:12],
)
def test_a_bad_manifest_is_refused_with_its_cause(text, cause):
    with pytest.raises(MoescopeError, match=cause):
        rewrite(text, OPTIONS)


def test_the_command_prints_a_manifest_that_remove_turns_back(tmp_path):
    (tmp_path / "vllm.yaml").write_text(yaml.safe_dump(deployment()))
    command = [*MOESCOPE, "inject", "-f"]
    added = subprocess.run([*command, tmp_path / "vllm.yaml", "--image", "m:1"], capture_output=True, text=True)
    assert "image: m:1" in added.stdout
    assert "PYTHONPATH" in added.stderr
    removed = subprocess.check_output([*command, "-", "--remove"], input=added.stdout, text=True)
    assert yaml.safe_load(removed) == deployment()
