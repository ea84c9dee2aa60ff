"""From a pod's spec to what kubelet would tell the runtime: its QoS class and its containers' resources."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from nri_plugin.formats.kinds import Object
from nri_plugin.manifests.fields import Fields
from nri_plugin.manifests.quantity import parse_thousandths, whole
from nri_plugin.model.annotation_keys import concerning_us
from nri_plugin.model.pod import DEFAULT_PERIOD, MAX_SHARES, QoS, Resources, millicpu_from_cgroup
from nri_plugin.model.pod_spec import HUGEPAGES, ContainerSpec, PodManifest, PodSpec, peak_use
from nri_plugin.support.text import BadInput, quote, suggest

_COMPUTE = ("cpu", "memory")
_BUILT_IN = (*_COMPUTE, "ephemeral-storage")
_LEAST_QUOTA = 1000

_Amounts = Mapping[str, int]  # resource name -> thousandths

_MIRROR = "kubernetes.io/config.mirror"
# Our name for the claim that the scheduler makes for extended resources. No claim of the pod's can have it.
_EXTENDED_CLAIM = "extended resources"


class _Needs(NamedTuple):
    """The `resources` of a container or a pod."""

    requests: _Amounts
    limits: _Amounts


def read_pod_spec(spec: Fields, status: Fields | None = None, infeasible: bool = False) -> PodSpec:
    """Read a pod's spec. Raises BadInput if the API server would reject its containers or resources.

    A pod with a `status` has passed the server, so names that we do not know are skipped. `infeasible` says
    that kubelet has turned down the resize that the spec asks for.
    """
    inits, apps = spec.sections("initContainers"), spec.sections("containers")
    if not apps:
        raise BadInput(f"{spec.path_of('containers')} is missing or empty")
    containers = [*inits, *apps]
    names = _names(containers)
    finishes = [init.text("restartPolicy").lower() != "always" for init in inits] + [False] * len(apps)
    strict = status is None
    status = status or Fields({})
    statuses = {
        each.text("name"): each
        for key in ("initContainerStatuses", "containerStatuses")
        for each in status.sections(key)
    }

    needs = []
    for name, container in zip(names, containers, strict=True):
        requests, limits = _read_needs(container, strict)
        need = _Needs({**limits, **requests}, limits)  # a container's request defaults to its limit
        needs.append(_during_resize(need, statuses[name], infeasible) if name in statuses else need)
    summed = _Needs(*(peak_use(zip(amounts, finishes, strict=True)) for amounts in zip(*needs, strict=True)))

    own = _during_resize(_read_needs(spec, strict), status, infeasible)
    pod_level = bool(own.requests or own.limits)
    requests = {**own.limits, **summed.requests, **own.requests}
    limits = {name: own.limits.get(name, summed.limits.get(name, 0)) for name in _COMPUTE}
    overhead = _read_amounts(spec, "overhead", strict)
    return PodSpec(
        _qos([_Needs(requests, own.limits)] if pod_level else needs),
        replace(_as_runtime_sees(requests, limits), millicpu=requests.get("cpu", 0)),
        tuple(
            _container(containers[index], needs[index], own, index < len(inits), finishes[index])
            for index in range(len(containers))
        ),
        spec.text("runtimeClassName"),
        pod_level,
        whole(requests.get("memory", 0)),
        _hugepages({**requests, **own.limits}),
        Resources(overhead.get("cpu", 0), memory=whole(overhead.get("memory", 0))),
    )


def _container(fields: Fields, need: _Needs, pod: _Needs, init: bool, finishes: bool) -> ContainerSpec:
    devices = {name: whole(amount) for name, amount in _nonzero(need.requests).items() if "/" in name}
    millicpu = need.requests.get("cpu", 0)
    claims = fields.section("resources").sections("claims")
    return ContainerSpec(
        fields.text("name"),
        # kubelet gives a container with no limit the pod's, and one with no request shares to match.
        _as_runtime_sees(need.requests, {**pod.limits, **_nonzero(need.limits)}),
        init,
        finishes,
        tuple(devices),
        millicpu,
        whole(need.requests.get("memory", 0)),
        0 < millicpu == need.limits.get("cpu"),
        devices,
        tuple((claim.text("name"), claim.text("request")) for claim in claims),
    )


def _during_resize(need: _Needs, status: Fields, infeasible: bool) -> _Needs:
    """Count what kubelet has allocated if that is more or the spec is infeasible, as the scheduler does."""
    allocated = _read_amounts(status, "allocatedResources", strict=False)
    allocated = allocated or _read_amounts(status.section("resources"), "requests", strict=False)
    requests, limits = dict(need.requests), dict(need.limits)
    for name in _COMPUTE:
        if name in requests and name in allocated and (infeasible or allocated[name] > requests[name]):
            if limits.get(name) == requests[name]:
                limits[name] = allocated[name]
            requests[name] = allocated[name]
    return _Needs(requests, limits)


def _names(containers: Iterable[Fields]) -> list[str]:
    names: dict[str, None] = {}
    for container in containers:
        name = container.text("name")
        if not name or name in names:
            raise BadInput(f"{container.path} needs a name that no other container of the pod has")
        names[name] = None
    return list(names)


def _read_needs(owner: Fields, strict: bool) -> _Needs:
    resources = owner.section("resources")
    if strict:
        resources.allow_only("requests", "limits", "claims")
    needs = _Needs(_read_amounts(resources, "requests", strict), _read_amounts(resources, "limits", strict))
    for name, request in needs.requests.items():
        if request > needs.limits.get(name, request):
            raise BadInput(f"{resources.path} asks for more {name} than its limit")
    return needs


def _read_amounts(resources: Fields, key: str, strict: bool) -> _Amounts:
    amounts = {}
    for name, text in resources.texts(key).items():
        try:
            if name.startswith(HUGEPAGES):
                _page_size(name)
            elif strict and "/" not in name and name not in _BUILT_IN:
                raise BadInput(f"no resource has that name: {suggest(name, _BUILT_IN)}")
            amounts[name] = parse_thousandths(text or "0")
        except BadInput as error:
            raise BadInput(f"{resources.section(key).path_of(name)}: {error}") from None
    return amounts


def _page_size(resource: str) -> int:
    size = whole(parse_thousandths(resource.removeprefix(HUGEPAGES)))
    if not size:
        raise BadInput(f"{quote(resource)} names no size of page")
    return size


def _qos(needs: Sequence[_Needs]) -> QoS:
    pairs = [(need.requests.get(name, 0), need.limits.get(name, 0)) for need in needs for name in _COMPUTE]
    if all(request == limit != 0 for request, limit in pairs):
        return QoS.GUARANTEED
    return QoS.BURSTABLE if any(request or limit for request, limit in pairs) else QoS.BEST_EFFORT


def _as_runtime_sees(requests: _Amounts, limits: _Amounts) -> Resources:
    """The request goes to CPU shares and back, so that a plan loses the same precision as the daemon."""
    limit = limits.get("cpu", 0)
    quota = max(limit * DEFAULT_PERIOD // 1000, _LEAST_QUOTA) if limit else 0
    shares = min(requests.get("cpu", limit) * 1024 // 1000, MAX_SHARES)
    return Resources(
        millicpu=millicpu_from_cgroup(shares, quota, DEFAULT_PERIOD),
        quota=quota,
        memory=whole(limits.get("memory", 0)),
        hugepages=_hugepages(limits),
    )


def _hugepages(amounts: _Amounts) -> dict[int, int]:
    return {
        _page_size(name): whole(amount)
        for name, amount in amounts.items()
        if amount and name.startswith(HUGEPAGES)
    }


def _nonzero(amounts: _Amounts) -> _Amounts:
    return {name: amount for name, amount in amounts.items() if amount}


def read_pod(api_object: Object) -> PodManifest:
    """Read what bears on placement from a Pod object. Raises BadInput, naming the field."""
    pod = Fields(api_object)
    metadata, status = pod.section("metadata"), pod.section("status")
    annotations = metadata.texts("annotations")
    spec = read_pod_spec(pod.section("spec"), status, _resize_is_infeasible(metadata, status))
    # The server knows which feature gates are on.
    if (qos := status.text("qosClass")) != spec.qos and qos in tuple(QoS):
        spec = replace(spec, qos=QoS(qos))
    claims = _claims(pod.section("spec"), status)
    if "extendedResourceClaimStatus" in status:
        extended = status.section("extendedResourceClaimStatus")
        claims[_EXTENDED_CLAIM] = extended.text("resourceClaimName")
        spec = _through_claim(spec, extended.sections("requestMappings"))
    return PodManifest(
        metadata.text("namespace") or "default",
        metadata.text("name"),
        metadata.texts("labels"),
        concerning_us(annotations),
        spec,
        metadata.text("uid"),
        status.text("phase"),
        "deletionTimestamp" in metadata,
        pod.section("spec").text("nodeName"),
        _MIRROR in annotations,
        claims,
    )


def _through_claim(spec: PodSpec, mappings: Iterable[Fields]) -> PodSpec:
    """Turn the extended resources that DRA serves, and no device plugin, into requests of their claim."""
    containers = {each.name: each for each in spec.containers}
    for mapping in mappings:
        if old := containers.get(mapping.text("containerName")):
            counts = {
                name: n for name, n in old.device_counts.items() if name != mapping.text("resourceName")
            }
            claims = (*old.claims, (_EXTENDED_CLAIM, mapping.text("requestName")))
            containers[old.name] = replace(old, devices=tuple(counts), device_counts=counts, claims=claims)
    return replace(spec, containers=tuple(containers.values()))


def _claims(spec: Fields, status: Fields) -> dict[str, str]:
    """Map the pod's claims to ResourceClaims. Its status names those that were made from a template."""
    claims = (*spec.sections("resourceClaims"), *status.sections("resourceClaimStatuses"))
    return {claim.text("name"): claim.text("resourceClaimName") for claim in claims}


def _resize_is_infeasible(metadata: Fields, status: Fields) -> bool:
    for condition in status.sections("conditions"):
        if condition.text("type") == "PodResizePending":
            generation = metadata.count("generation", 0)
            of_this_spec = condition.count("observedGeneration", generation) >= generation
            return of_this_spec and condition.text("reason") == "Infeasible"
    return status.text("resize") == "Infeasible"  # before Kubernetes 1.33
