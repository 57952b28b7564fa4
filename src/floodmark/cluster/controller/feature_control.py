"""Raises feature levels once every member supports them: Kafka's `FeatureControlManager`.

Release 0.1.0 looks at the store's format only as it starts, and no guard can cover a broker that
has yet to register. So leaving that release behind takes two commits. The first raises the format
and stores a `Features` record with no levels. From that revision on, every image leaves a broker
that is too old out of its brokers, so that it joins no ISR, and it is expelled. The second commit
sets the levels, and is planned from an image that shows whoever came in before the first.

Every broker does this work, since the controller may be the one that has to be expelled.
"""

import enum
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from floodmark.cluster.controller.administration import store_timeout
from floodmark.cluster.features import SUPPORTED, Feature, supports
from floodmark.cluster.image import MetadataImage
from floodmark.cluster.records import FORMAT_VERSION, Features, MetadataRecord
from floodmark.cluster.stores.interface import Applied, Change
from floodmark.cluster.view import NO_CHANGE, ClusterView
from floodmark.protocol.errors import ErrorCode, KafkaError

logger = logging.getLogger(__name__)

_START_WAIT_S = 2.0
_NAME_SHOWN_MAX = 100


class UpgradeType(enum.IntEnum):
    UPGRADE = 1
    SAFE_DOWNGRADE = 2
    UNSAFE_DOWNGRADE = 3


class FeatureUpdate(NamedTuple):
    level: int
    upgrade_type: int = UpgradeType.UPGRADE


class Plan(NamedTuple):
    guarded: Sequence[MetadataRecord]
    changes: Sequence[Change]
    #: For the log, once it is committed.
    text: str
    log_level: int = logging.INFO


def plan_features(image: MetadataImage) -> Plan | None:
    """The next commit that the features call for, if any."""
    cluster, features = image.cluster, image.features
    if cluster is None:
        return None  # Somebody has emptied the store.
    for node_id, registration in image.registrations.items():
        if node_id not in image.brokers:
            # Every release stops when it finds its registration gone and its node removed.
            node, leased = image.nodes[node_id], image.leased_by(registration)
            changes = [replace(node, removed=True).put(), *(each.delete() for each in leased)]
            text = f"Broker {node_id} is too old for the cluster's features, and was expelled."
            return Plan([node, *leased], changes, f"{text} Upgrade it", logging.WARNING)
    if features is None:
        if _lacking(image, Feature.FLOODMARK_VERSION, 1):
            return None
        changes = [replace(cluster, format_version=FORMAT_VERSION).put(), Features().put()]
        text = "Every broker has been upgraded, so release 0.1.0 can no longer join"
        return Plan([cluster, Features()], changes, text)
    raised = {
        name: level
        for name, levels in _levels_to_come(features).items()
        for level in levels
        if not _lacking(image, name, level)
    }
    if not raised:
        return None
    new = replace(features, epoch=features.epoch + 1, levels={**features.levels, **raised})
    return Plan([features], [new.put()], f"Finalized {_listed(raised)}")


def holding_back(image: MetadataImage) -> list[int]:
    """The members for whose sake some feature is below the level that this release could run."""
    to_come = _levels_to_come(image.features or Features())
    return sorted({node for name in to_come for node in _lacking(image, name, to_come[name][-1])})


def updated(image: MetadataImage, updates: Mapping[str, FeatureUpdate]) -> Features:
    """The record that has all of `updates`, but for its epoch. Raises if any is refused."""
    old = image.features or Features()
    levels, held = dict(old.levels), set(old.held)
    for name, update in updates.items():
        if problem := _why_refused(image, name, update):
            reason = f"Cannot set {name[:_NAME_SHOWN_MAX]!r} to level {update.level}: {problem}."
            raise KafkaError(ErrorCode.INVALID_UPDATE_VERSION, f"{reason} Nothing was changed.")
        levels[name] = update.level
        if update.level == SUPPORTED[name][1]:
            held.discard(name)
        elif update.upgrade_type != UpgradeType.UPGRADE:
            held.add(name)
    levels = {name: level for name, level in levels.items() if level}
    return replace(old, levels=levels, held=tuple(sorted(held)))


def _why_refused(image: MetadataImage, name: str, update: FeatureUpdate) -> str | None:
    level, upgrade_type = update
    present = image.features.levels.get(name, 0) if image.features else 0
    if upgrade_type not in tuple(UpgradeType):
        return f"there is no upgrade type {upgrade_type}"
    if name not in SUPPORTED:
        return "Floodmark has no such feature"
    lowest, highest = SUPPORTED[name]
    if not lowest <= level <= highest:
        return f"this release supports levels {lowest} to {highest}"
    if level < present and upgrade_type == UpgradeType.UPGRADE:
        return f"it is at level {present}, so ask for a downgrade"
    if level > present and upgrade_type != UpgradeType.UPGRADE:
        return f"it is at level {present}, so ask for an upgrade"
    if level < present and name == Feature.FLOODMARK_VERSION:
        return "the cluster may hold data that an earlier release would misread"
    if old := _lacking(image, name, level) if image.is_upgraded else holding_back(image):
        return f"upgrade or remove broker {', '.join(map(str, old))} first"
    return None if image.is_upgraded else "the upgrade is just being finalized, so try again"


def _levels_to_come(features: Features) -> dict[str, range]:
    """For each feature that may yet rise by itself, the higher levels that this release has."""
    ranges = (
        (str(name), range(max(lowest, features.levels.get(name, 0) + 1), highest + 1))
        for name, (lowest, highest) in SUPPORTED.items()
    )
    return {name: levels for name, levels in ranges if levels and name not in features.held}


def _lacking(image: MetadataImage, name: str, level: int) -> list[int]:
    """The members, up or down, that cannot run at this level."""
    return [node for node in image.members if not supports(image.nodes[node], name, level)]


def _listed(levels: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={level}" for name, level in levels.items())


class FeatureControl:
    def __init__(self, view: ClusterView) -> None:
        self._view = view
        self._named: list[int] = []

    async def run(self) -> None:
        """Call once this broker has registered, so that it counts among the members."""
        view, image = self._view, self._view.image
        while True:
            await view.until(lambda: plan_features(image) or holding_back(image) != self._named)
            if plan := plan_features(image):
                outcome = await view.commit([each.guard() for each in plan.guarded], plan.changes)
                if isinstance(outcome, Applied):
                    logger.log(plan.log_level, "%s", plan.text)
            elif (old := holding_back(image)) != self._named:
                self._named = old
                _warn_of(old)

    async def until_settled(self) -> None:
        """Wait for the levels that this start allows, so that the first client sees them."""
        await self._view.until(lambda: not plan_features(self._view.image), _START_WAIT_S)

    async def update(self, updates: Mapping[str, FeatureUpdate], *, validate_only: bool) -> None:
        """Set levels as an operator asks. One that is lowered stays so until it is raised again."""
        view = self._view
        async with store_timeout():
            while updates:
                new = updated(view.image, updates)
                if validate_only:
                    return
                # With nothing to change, the guard still shows whether this image is behind.
                is_same = new == view.image.features
                change = NO_CHANGE if is_same else replace(new, epoch=new.epoch + 1).put()
                if isinstance(await view.commit([new.guard()], [change]), Applied):
                    levels = {name: update.level for name, update in updates.items()}
                    logger.info("Finalized %s, as an operator asked", _listed(levels))
                    return


def _warn_of(old: Sequence[int]) -> None:
    if old:
        logger.warning(
            "New features wait for the upgrade of broker %s. Start each on this release. If one is"
            " gone for good, use `floodmark brokers drain` and `floodmark brokers remove` on it",
            ", ".join(map(str, old)),
        )
