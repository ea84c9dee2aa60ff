"""Checks the settings in a config's profiles, by having the rules read each as an annotation."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import islice

from nri_plugin.model.annotation_keys import OURS
from nri_plugin.model.config import Config, parse_config
from nri_plugin.model.pod import Pod, QoS, Resources
from nri_plugin.model.profiles import NO_PROFILES, Profile, Setting, settings_of
from nri_plugin.policy.allocator.read import KEYS
from nri_plugin.policy.request.annotations import Annotations, is_scope
from nri_plugin.policy.request.request import Request
from nri_plugin.policy.rules import RULES
from nri_plugin.support.text import BadInput, quote, suggest

_MAX_PROBLEMS = 8


def read_config(source: bytes | str) -> Config:
    """Parse a config file and check its profiles. Raises BadInput, naming the entry and the key at fault."""
    config = parse_config(source)
    problems = (
        f"profiles[{index}] ({quote(profile.name)}): {problem}"
        for index, profile in enumerate(config.profiles)
        for problem in _problems(profile)
    )
    if text := "; ".join(islice(problems, _MAX_PROBLEMS)):
        raise BadInput(text)
    return config


@lru_cache(maxsize=256)
def judge_value(key: str, text: str) -> tuple[str, bool]:
    """Return what is wrong with an annotation's value, if anything, and whether it needs trust."""
    pod = Pod("", "", "", "", QoS.GUARANTEED, annotations={key + OURS: text})
    annotations = Annotations(pod, "", Config(), KEYS, "", None, NO_PROFILES)
    for rule in RULES:
        if rule.key == key:
            rule.read(Request(pod, "", Resources()), annotations)
    faults = (each.text.partition(": ")[2] for each in annotations.problems)
    return next(faults, ""), annotations.denied


def _problems(profile: Profile) -> Iterator[str]:
    for key in profile.forbidden:
        if key.lower() not in KEYS:
            yield f"forbidden has the unknown key {quote(key)}: {_nearest(key)}"
    for section, written in ("defaults", profile.defaults), ("forced", profile.forced):
        for setting in settings_of(profile, written):
            if problem := _problem(setting):
                yield f"in {section}, {problem}"


def _problem(setting: Setting) -> str:
    name = quote(setting.key + setting.scope)
    if setting.key not in KEYS:
        return f"{name} is not a setting: {_nearest(setting.key)}"
    if not is_scope(setting.scope) or setting.scope == "/container.":
        return f"{name} is not a setting: after the slash, write pod or container.NAME"
    fault, needs_trust = judge_value(setting.key, setting.text)
    if fault:
        return f"{name}: {fault}"
    if needs_trust and not setting.profile.by_namespace:
        which = " narrower than '*'," if setting.profile.namespaces else ""
        return (
            f"{name}: {quote(setting.text)} is privileged, so the profile needs namespaces{which} or "
            "namespaceLabels: a pod's own labels cannot earn it"
        )
    return ""


def _nearest(key: str) -> str:
    return suggest(key.lower().partition("/")[0].removesuffix(OURS), KEYS)
